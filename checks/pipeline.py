"""The steps of each command, in order."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from checks.model.change import PullRequest
from checks.model.report import Report, Step
from checks.rules.title import title_from
from checks.steps.coverage import measure_with_cache
from checks.steps.draft import Draft
from checks.steps.lint import lint
from checks.steps.measure import from_reports, from_run, python_sources
from checks.steps.plan import choose, place, planned
from checks.steps.tests import run_suites
from checks.steps.work import Work
from checks.testing.interpreter import Interpreter


@dataclass(frozen=True)
class Selection:
    """Which suites to run. By default, those that the change puts at risk."""

    everything: bool = False
    names: Sequence[str] = ()


@dataclass(frozen=True)
class Manner:
    """How to run them."""

    skip: Collection[Step] = ()
    python: str | None = None
    device: str | None = None
    for_post: bool = False


def run(work: Work, pr: PullRequest, selection: Selection, how: Manner) -> Report:
    title = title_from(work.change.commits, work.settings.policy.title) if pr.title is None else pr.title
    draft = Draft(work.settings, work, replace(pr, title=title, target=work.target))
    if "lint" not in how.skip:
        lint(draft, offer_description=not work.change.last_commit)
    if "tests" not in how.skip:
        interpreter = Interpreter.chosen(work.project, how.python)
        suites = place(work, choose(draft, work, selection.everything, selection.names), interpreter, how.device)
        sources = None if "coverage" in how.skip else python_sources(work)
        traced = run_suites(draft, work, suites, interpreter, sources)
        if sources is not None and how.for_post:
            draft.lines = from_run(work, traced, sources).lines()
        elif sources is not None:
            ended = all(suite.status in ("passed", "failed") for suite in draft.suites)
            whole = ended and not draft.left_out and all(suite.whole for suite in draft.suites)
            finished = ended and not (selection.names and draft.left_out)
            measure_with_cache(draft, work, from_run(work, traced, sources), whole, finished)
    return draft.report()


def plan_only(work: Work, selection: Selection) -> Report:
    draft = Draft(work.settings, work, PullRequest(target=work.target))
    suites = place(work, choose(draft, work, selection.everything, selection.names))
    draft.suites = [planned(work, suite) for suite in suites]
    return draft.report()


def coverage_only(work: Work, reports: Sequence[tuple[str, Path]], python: str | None) -> Report:
    draft = Draft(work.settings, work, PullRequest(target=work.target))
    measured, draft.observations = from_reports(work, reports, python)
    measure_with_cache(draft, work, measured)
    return draft.report()
