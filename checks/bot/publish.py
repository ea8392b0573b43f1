"""Writes a report to GitHub: the required check, the labels, the three comments and the inline comments.

Each part is written only if it differs from what GitHub already shows.
"""

from collections.abc import Mapping

from checks.bot.ci.jobs import CommitChecks
from checks.bot.ci.model import CiStatus
from checks.bot.ci.render import render_status_comment
from checks.bot.ci.status import read_ci_status
from checks.bot.comments import COVERAGE_COMMENT, MAX_COMMENT_LENGTH, REVIEW_COMMENT, STATUS_COMMENT, make_marker
from checks.bot.inline_comments import publish_inline_comments
from checks.bot.labels import publish_labels
from checks.bot.outcome import RefreshOutcome
from checks.bot.policy import BotKeys
from checks.bot.pull_request_context import PullRequestContext
from checks.bot.required_check import MAX_SUMMARY_BYTES, publish_verdict
from checks.bot.staleness import check_before_next_write
from checks.bot.state import BotState, StoredModelReview
from checks.core.report import Report
from checks.core.rule import Rule, RuleCatalog
from checks.report.comments import Page, render_coverage, review
from checks.steps.assist.rules import RULES as ASSIST_RULES

_FIRST_TIME_ASSOCIATIONS = ("FIRST_TIME_CONTRIBUTOR", "FIRST_TIMER")  # values of GitHub's `author_association`


def publish_report(
    context: PullRequestContext,
    checks: CommitChecks,
    report: Report,
    state: BotState,
    skips: Mapping[str, str],
    outcome: RefreshOutcome,
) -> None:
    """Publish everything, and record the CI status and any failed writes in `outcome`.

    `skips` maps each name in a `/skip-ci` to the maintainer who gave it.
    """
    bot_policy = BotKeys.of(context.settings.policy).bot
    state = _record_report(state, report, context.settings.rules)

    # The verdict goes first, because it decides whether the pull request can merge.
    writes_before = context.api.write_count
    check_before_next_write(context)
    outcome.verdict_is_unpublished = True
    with outcome.recording_write_errors():
        publish_verdict(context, checks, report, review(_renderer(context), report, MAX_SUMMARY_BYTES))
        outcome.verdict_is_unpublished = False
    if context.api.write_count > writes_before:  # the verdict is itself one of the jobs in the CI status
        checks = CommitChecks.read(context.api, context.head_sha)
    outcome.ci_status = read_ci_status(context, checks.jobs, skips)

    check_before_next_write(context)  # again, because reading the logs of failed jobs takes a while
    if bot_policy.labels and report.change:
        with outcome.recording_write_errors():
            added_labels = publish_labels(context, report.impact, state.added_labels)
            state = state.model_copy(update={"added_labels": added_labels})

    bodies = {REVIEW_COMMENT: _review_comment_body(context, report, state)}
    have_results_expired = any(finding.rule == "results-expired" for finding in report.findings)
    if "tests" in report.steps or (context.comments.of_kind(COVERAGE_COMMENT) and not have_results_expired):
        bodies[COVERAGE_COMMENT] = _coverage_comment_body(context, report)
    bodies[STATUS_COMMENT] = status_comment_body(context, outcome.ci_status)
    with outcome.recording_write_errors():
        context.comments.publish_all(bodies)

    if bot_policy.inline:
        with outcome.recording_write_errors():
            publish_inline_comments(context, report)


def status_comment_body(context: PullRequestContext, status: CiStatus) -> str:
    marker = make_marker(STATUS_COMMENT)
    return marker + render_status_comment(_renderer(context), status, MAX_COMMENT_LENGTH - len(marker))


def _review_comment_body(context: PullRequestContext, report: Report, state: BotState) -> str:
    pull_request = context.pull_request
    newcomer = pull_request.author if pull_request.author_association in _FIRST_TIME_ASSOCIATIONS else None
    resolved = list(state.resolved_findings.values())
    marker = make_marker(REVIEW_COMMENT, state)
    return marker + review(_renderer(context), report, MAX_COMMENT_LENGTH - len(marker), newcomer, resolved)


def _coverage_comment_body(context: PullRequestContext, report: Report) -> str:
    marker = make_marker(COVERAGE_COMMENT)
    return marker + render_coverage(_renderer(context), report, MAX_COMMENT_LENGTH - len(marker))


def _renderer(context: PullRequestContext) -> Page:
    return Page(context.settings.templates, context.pull_request.base.repo.html_url, context.head_sha)


def _record_report(state: BotState, report: Report, rules: RuleCatalog) -> BotState:
    """Return the state with the report's findings, and with the language model's review if the report has one."""
    change_was_read = report.change is not None
    has_ci_results = report.coverage is not None  # the bot computes coverage only once the jobs have reported

    def was_checked(rule: Rule) -> bool:
        return change_was_read and (has_ci_results or not rule.needs_ci_results)

    state = state.with_findings(report.findings, rules, was_checked)
    if report.assist is None:
        return state

    model_findings = []
    for finding in report.findings:
        if finding.rule in ASSIST_RULES:
            model_findings.append(finding.model_copy(update={"fix": None}))  # the advice is looked up again each time
    return state.model_copy(update={"model_review": StoredModelReview(assist=report.assist, findings=model_findings)})
