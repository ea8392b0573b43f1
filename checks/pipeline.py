"""The steps of `checks run`, in order."""

from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass, replace

from checks.model.change import PullRequest
from checks.model.report import Report, Step
from checks.rules.title import title_from
from checks.sources.temporary import remove_leftovers
from checks.steps.analyse import analyse
from checks.steps.assist import assist
from checks.steps.coverage import cover_run
from checks.steps.draft import Draft
from checks.steps.lint import lint
from checks.steps.measure import from_run, python_sources
from checks.steps.mutants import mutate
from checks.steps.plan import Selection, choose, place
from checks.steps.proof import prove
from checks.steps.tests import run_suites
from checks.steps.tools import Tools
from checks.steps.variants import VariantRunner
from checks.steps.work import Work
from checks.testing.inspector import Inspector
from checks.testing.interpreter import Interpreter


@dataclass(frozen=True)
class Manner:
    """How to run them."""

    skip: Collection[Step] = ()
    python: str | None = None
    device: str | None = None
    for_post: bool = False


def run(work: Work, pr: PullRequest, selection: Selection, how: Manner) -> Report:
    remove_leftovers()
    title = title_from(work.change.commits, work.settings.policy.title) if pr.title is None else pr.title
    draft = Draft(work.settings, work, replace(pr, title=title, target=work.target))
    interpreter = Interpreter.chosen(work.project, how.python)
    with closing(VariantRunner(work)) as variants, closing(Inspector(interpreter)) as inspector:
        if "lint" not in how.skip:
            lint(draft, offer_description=not work.change.last_commit)
        if "analyse" not in how.skip:
            analyse(draft, work, Tools(work, interpreter, variants.scratch).review())
        if "tests" not in how.skip:
            suites = place(work, choose(draft, work, selection), interpreter, how.device)
            sources = None if "coverage" in how.skip else python_sources(work)
            try_base = "proof" not in how.skip or work.settings.policy.tolerate_base_failures
            tested = run_suites(draft, work, suites, inspector, sources, variants if try_base else None)
            if sources is not None:
                cover_run(draft, work, from_run(work, tested.traced, sources), how.for_post, bool(selection.names))
            if "proof" not in how.skip:
                prove(draft, work, variants, tested, any_title=how.for_post, by_name=bool(selection.names))
            if "mutants" not in how.skip:
                mutate(draft, work, variants, tested)
        draft.observations += variants.notes
    if "assist" not in how.skip and not how.for_post:
        assist(draft, work)
    return draft.report()
