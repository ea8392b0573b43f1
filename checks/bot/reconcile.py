"""Brings a pull request up to date with what GitHub says now. Any event, in any order, needs no more than this."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from checks.bot import commands
from checks.bot.artifacts import is_of
from checks.bot.backport import backport
from checks.bot.ci_status import Status
from checks.bot.comments import COVERAGE, REVIEW, STATUS, marker, room_after
from checks.bot.github.client import GitHubRefused, GitHubUnavailable, log
from checks.bot.github.payloads import PullRequestPayload
from checks.bot.inline import publish_inline
from checks.bot.jobs import Ci, is_workflow, read_runs
from checks.bot.labels import publish_labels
from checks.bot.policy import BotKeys
from checks.bot.pull_request_context import PullRequestContext, RepoSession
from checks.bot.required_check import SUMMARY_LIMIT, publish_verdict
from checks.bot.state import Assisted, BotState
from checks.bot.status import read_status
from checks.bot.status_formats import status_comment
from checks.bot.verify_results import judge, stopped
from checks.config.settings import default_settings
from checks.core.errors import CannotCheck
from checks.core.report import Report
from checks.core.rule import Rule
from checks.core.workflow_names import TESTS_WORKFLOW
from checks.report import comments as render

_MOST_ROUNDS = 4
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
        except (GitHubRefused, GitHubUnavailable) as error:
            log.warning("%s", error.cause)
            self.unwritten.append(error)


def reconcile(
    session: RepoSession, number: int, given: Sequence[Report] | None = None, only_status: bool = False
) -> Outcome:
    """A run that is overtaken by a push or an edit starts again, so that the last word is about the live state."""
    for _ in range(_MOST_ROUNDS):
        pr, outcome, writes = PullRequestContext.to(session, number), Outcome(), session.api.writes
        try:
            if given and not all(is_of(report, pr.pull.head.sha) for report in given):
                log.warning("Not posted: a report is not of the head, %.7s.", pr.pull.head.sha)
            elif only_status:
                _status_alone(pr, outcome)
            elif pr.pull.state == "open":
                _everything(pr, given, outcome)
            else:
                with outcome.writing():
                    backport(pr)
            if session.api.writes > writes:
                with outcome.writing():
                    _require_unmoved(pr)
            return outcome
        except _Moved:
            continue
    raise GitHubUnavailable(f"Pull request {number} kept changing.")


def _require_unmoved(pr: PullRequestContext) -> None:
    if pr.api.get(PullRequestPayload, f"pulls/{pr.pull.number}").checked != pr.pull.checked:
        raise _Moved


def _require_same_tests(pr: PullRequestContext, judged: Ci) -> None:
    """A run that saw the tests end may have written before us, and no event would come to put that right."""
    then, now = (
        [run for run in runs if is_workflow(run, TESTS_WORKFLOW) and run.status == "completed"]
        for runs in (judged.runs, read_runs(pr.api, pr.pull.head.sha))
    )
    if then != now:
        raise _Moved


def _memory(pr: PullRequestContext) -> BotState:
    return pr.comments.memory().at(pr.pull.head.sha, max((c.id for c in pr.comments.all), default=0))


def _status_alone(pr: PullRequestContext, outcome: Outcome) -> None:
    jobs = Ci.read(pr.api, pr.pull.head.sha).jobs
    outcome.status = read_status(pr, jobs, commands.skips(pr, _memory(pr)))
    pr.api.before_next_write = lambda: _require_unmoved(pr)
    with outcome.writing():
        pr.comments.keep({STATUS: _status_body(pr, outcome.status)})


def _everything(pr: PullRequestContext, given: Sequence[Report] | None, outcome: Outcome) -> None:
    api, memory = pr.api, _memory(pr)
    ci, writes = Ci.read(api, pr.pull.head.sha), api.writes
    with outcome.writing():
        memory = commands.obey(pr, memory, ci.jobs)
    if api.writes > writes:  # a job may have been started again
        ci = Ci.read(api, pr.pull.head.sha)
    skips = commands.skips(pr, memory)
    outcome.report, writes = judge(pr, ci, memory, skips, given), api.writes
    try:
        _publish(pr, ci, outcome.report, memory, skips, outcome)
    except (GitHubRefused, GitHubUnavailable):
        raise
    except CannotCheck as error:  # one of the repository's templates failed
        outcome.report = stopped(pr, error)
        pr.settings = default_settings(pr.mirror.head, pr.settings.say.lang)
        _publish(pr, ci, outcome.report, memory, skips, outcome)
    if api.writes > writes:
        with outcome.writing():
            _require_same_tests(pr, ci)


def _publish(
    pr: PullRequestContext, ci: Ci, report: Report, memory: BotState, skips: dict[str, str], outcome: Outcome
) -> None:
    api, pull, templates, bot = pr.api, pr.pull, pr.settings.templates, BotKeys.of(pr.settings.policy).bot
    page = render.Page(templates, pull.base.repo.html_url, pull.head.sha)

    def was_checked(rule: Rule) -> bool:
        return report.change is not None and (report.coverage is not None or not rule.needs_ci_results)

    memory = memory.after(report.findings, templates.rules, was_checked)
    if report.assist:
        suspects = [each.model_copy(update={"fix": None}) for each in report.findings if each.rule == "assist-suspect"]
        memory = memory.model_copy(update={"assisted": Assisted(assist=report.assist, findings=suspects)})

    api.before_next_write, writes = lambda: _require_unmoved(pr), api.writes
    outcome.unpublished = True
    with outcome.writing():
        publish_verdict(pr, ci, report, render.review(page, report, SUMMARY_LIMIT))
        outcome.unpublished = False
    jobs = (Ci.read(api, pull.head.sha) if api.writes > writes else ci).jobs
    outcome.status = read_status(pr, jobs, skips)

    api.before_next_write = lambda: _require_unmoved(pr)  # reading logs takes a while
    if bot.labels and report.change:
        with outcome.writing():
            memory = memory.model_copy(update={"labels": publish_labels(pr, report.impact, memory.labels)})
    start, newcomer = marker(REVIEW, memory), pull.login if pull.author_association in _NEWCOMERS else None
    bodies = {REVIEW: start + render.review(page, report, room_after(start), newcomer, list(memory.resolved.values()))}
    if "tests" in report.steps or pr.comments.ours(COVERAGE):
        bodies[COVERAGE] = (start := marker(COVERAGE)) + render.coverage(page, report, room_after(start))
    bodies[STATUS] = _status_body(pr, outcome.status)
    with outcome.writing():
        pr.comments.keep(bodies)
    if bot.inline:
        with outcome.writing():
            publish_inline(pr, report)


def _status_body(pr: PullRequestContext, status: Status) -> str:
    page = render.Page(pr.settings.templates, pr.pull.base.repo.html_url, pr.pull.head.sha)
    return (start := marker(STATUS)) + status_comment(page, status, room_after(start))
