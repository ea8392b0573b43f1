"""Brings a pull request up to date with what GitHub says now. Any event, in any order, needs no more than this."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from checks.github import commands
from checks.github.artifacts import is_of
from checks.github.backport import backport
from checks.github.client import Refused, Unavailable, log
from checks.github.comments import COVERAGE, REVIEW, STATUS, marker, room_after
from checks.github.inline import publish_inline
from checks.github.jobs import Ci, is_workflow, read_runs
from checks.github.judge import judge, stopped
from checks.github.labels import publish_labels
from checks.github.payloads import Pull
from checks.github.status import read_status
from checks.github.verdict import SUMMARY_LIMIT, publish_verdict
from checks.github.visit import Site, Visit
from checks.model.conventions import TESTS_WORKFLOW
from checks.model.errors import CannotCheck
from checks.model.jobs import Status
from checks.model.memory import Assisted, Memory
from checks.model.report import Report
from checks.report import comments as render
from checks.steps.settings import default_settings

_MOST_ROUNDS = 4
_FROM_TESTS = ("tests-", "coverage-", "proof-", "mutant-", "code-lint", "code-type", "code-undefined")
_NEWCOMERS = ("FIRST_TIME_CONTRIBUTOR", "FIRST_TIMER")


class _Moved(Exception):
    """The pull request changed while we looked at it."""


@dataclass
class Outcome:
    """`unwritten` is what GitHub would not take. It never changes the verdict."""

    report: Report | None = None
    status: Status | None = None
    unwritten: list[CannotCheck] = field(default_factory=list)
    unpublished: bool = False  # the required check is among that, and may show an earlier verdict

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (Refused, Unavailable) as error:
            log.warning("%s", error.cause)
            self.unwritten.append(error)


def refresh(site: Site, number: int, given: Sequence[Report] | None = None, only_status: bool = False) -> Outcome:
    """A run that is overtaken by a push or an edit starts again, so that the last word is about the live state."""
    for _ in range(_MOST_ROUNDS):
        visit, outcome, writes = Visit.to(site, number), Outcome(), site.api.writes
        try:
            if given and not all(is_of(report, visit.pull.head.sha) for report in given):
                log.warning("Not posted: a report is not of the head, %.7s.", visit.pull.head.sha)
            elif only_status:
                _status_alone(visit, outcome)
            elif visit.pull.state == "open":
                _everything(visit, given, outcome)
            else:
                with outcome.writing():
                    backport(visit)
            if site.api.writes > writes:
                with outcome.writing():
                    _require_unmoved(visit)
            return outcome
        except _Moved:
            continue
    raise Unavailable(f"Pull request {number} kept changing.")


def _require_unmoved(visit: Visit) -> None:
    if visit.api.get(Pull, f"pulls/{visit.pull.number}").checked != visit.pull.checked:
        raise _Moved


def _require_same_tests(visit: Visit, judged: Ci) -> None:
    """A run that saw the tests end may have written before us, and no event would come to put that right."""
    then, now = (
        [run for run in runs if is_workflow(run, TESTS_WORKFLOW) and run.status == "completed"]
        for runs in (judged.runs, read_runs(visit.api, visit.pull.head.sha))
    )
    if then != now:
        raise _Moved


def _memory(visit: Visit) -> Memory:
    return visit.comments.memory().at(visit.pull.head.sha, max((c.id for c in visit.comments.all), default=0))


def _status_alone(visit: Visit, outcome: Outcome) -> None:
    jobs = Ci.read(visit.api, visit.pull.head.sha).jobs
    outcome.status = read_status(visit, jobs, commands.skips(visit, _memory(visit)))
    visit.api.before_next_write = lambda: _require_unmoved(visit)
    with outcome.writing():
        visit.comments.keep({STATUS: _status_body(visit, outcome.status)})


def _everything(visit: Visit, given: Sequence[Report] | None, outcome: Outcome) -> None:
    api, memory = visit.api, _memory(visit)
    ci, writes = Ci.read(api, visit.pull.head.sha), api.writes
    with outcome.writing():
        memory = commands.obey(visit, memory, ci.jobs)
    if api.writes > writes:  # a job may have been started again
        ci = Ci.read(api, visit.pull.head.sha)
    skips = commands.skips(visit, memory)
    outcome.report, writes = judge(visit, ci, memory, skips, given), api.writes
    try:
        _publish(visit, ci, outcome.report, memory, skips, outcome)
    except (Refused, Unavailable):
        raise
    except CannotCheck as error:  # one of the repository's templates failed
        outcome.report = stopped(visit, error)
        visit.settings = default_settings(visit.mirror.head, visit.settings.say.lang)
        _publish(visit, ci, outcome.report, memory, skips, outcome)
    if api.writes > writes:
        with outcome.writing():
            _require_same_tests(visit, ci)


def _publish(visit: Visit, ci: Ci, report: Report, memory: Memory, skips: dict[str, str], outcome: Outcome) -> None:
    api, pull, templates, bot = visit.api, visit.pull, visit.settings.templates, visit.settings.policy.bot
    page = render.Page(templates, pull.base.repo.html_url, pull.head.sha)
    unknown = ("",) if report.change is None else _FROM_TESTS if report.coverage is None else ()
    memory = memory.after(report.findings, unknown)
    if report.assist:
        suspects = [each.model_copy(update={"fix": None}) for each in report.findings if each.rule == "assist-suspect"]
        memory = memory.model_copy(update={"assisted": Assisted(assist=report.assist, findings=suspects)})

    api.before_next_write, writes = lambda: _require_unmoved(visit), api.writes
    outcome.unpublished = True
    with outcome.writing():
        publish_verdict(visit, ci, report, render.review(page, report, SUMMARY_LIMIT))
        outcome.unpublished = False
    jobs = (Ci.read(api, pull.head.sha) if api.writes > writes else ci).jobs
    outcome.status = read_status(visit, jobs, skips)

    api.before_next_write = lambda: _require_unmoved(visit)  # reading logs takes a while
    if bot.labels and report.change:
        with outcome.writing():
            memory = memory.model_copy(update={"labels": publish_labels(visit, report.impact, memory.labels)})
    start, newcomer = marker(REVIEW, memory), pull.login if pull.author_association in _NEWCOMERS else None
    bodies = {REVIEW: start + render.review(page, report, room_after(start), newcomer, list(memory.resolved.values()))}
    if "tests" in report.steps or visit.comments.ours(COVERAGE):
        bodies[COVERAGE] = (start := marker(COVERAGE)) + render.coverage(page, report, room_after(start))
    bodies[STATUS] = _status_body(visit, outcome.status)
    with outcome.writing():
        visit.comments.keep(bodies)
    if bot.inline:
        with outcome.writing():
            publish_inline(visit, report)


def _status_body(visit: Visit, status: Status) -> str:
    page = render.Page(visit.settings.templates, visit.pull.base.repo.html_url, visit.pull.head.sha)
    return (start := marker(STATUS)) + render.status(page, status, room_after(start))
