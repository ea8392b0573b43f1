"""Reaches the bot's verdict on a pull request from the reports of its CI jobs, without running any of its code."""

from collections.abc import Mapping, Sequence
from functools import partial

from checks import pipeline
from checks.bot.artifacts import baseline, head_reports
from checks.bot.commands import suite_named
from checks.bot.gates import review_gates
from checks.bot.github.client import GitHubRefused, GitHubUnavailable
from checks.bot.jobs import Ci
from checks.bot.pull_request_context import PullRequestContext
from checks.bot.state import BotState
from checks.core.errors import CannotCheck
from checks.core.observation import Observation
from checks.core.report import Report
from checks.core.workflow_names import TESTS_WORKFLOW, WORKFLOWS_FOLDER
from checks.steps.ci_results import CiResults
from checks.steps.report_builder import ReportBuilder


def judge(
    pr: PullRequestContext, ci: Ci, state: BotState, skips: Mapping[str, str], given: Sequence[Report] | None
) -> Report:
    """`given` are reports from the command line, which replace the workflow's artifacts."""
    pr.settings  # noqa: B018 - loading the settings is what sets `settings_error`
    if pr.settings_error:
        return stopped(pr, pr.settings_error)
    try:
        gates = list(review_gates(pr, pr.pull.text))
        return pipeline.run_on_ci_results(pr.run_context, _read_ci_results(pr, ci, state, skips, given), gates)
    except (GitHubUnavailable, GitHubRefused):
        raise
    except CannotCheck as error:
        return stopped(pr, error)


def _read_ci_results(
    pr: PullRequestContext, ci: Ci, state: BotState, skips: Mapping[str, str], given: Sequence[Report] | None
) -> CiResults:
    has_workflow = (pr.settings.top / WORKFLOWS_FOLDER / TESTS_WORKFLOW).is_file()
    reports: Sequence[Report] = given or ()
    waiting_reason = None
    if given is None and has_workflow:
        reports, waiting_reason = head_reports(pr, ci)

    suite_names = set(pr.settings.policy.suites)
    for report in reports:
        suite_names.update(suite.name for suite in report.suites)
    skipped_suites = {}
    for job, maintainer in skips.items():
        for name in suite_names:
            if suite_named(job) == name.lower():
                skipped_suites[name] = maintainer

    return CiResults(
        reports,
        expects_reports=has_workflow or given is not None,
        waiting_reason=waiting_reason,
        skipped_suites=skipped_suites,
        find_baseline=partial(baseline, pr),
        earlier_assist=state.assisted.assist if state.assisted else None,
        earlier_assist_findings=state.assisted.findings if state.assisted else (),
    )


def stopped(pr: PullRequestContext, error: CannotCheck) -> Report:
    """Return a failing report, so that a change which cannot be checked neither stays green nor stays pending."""
    cause = error.cause
    for top in (pr.settings.top, pr.mirror.head.top):
        cause = cause.replace(f"{top}/", "").replace(str(top), ".")
    report = ReportBuilder(pr.settings, pr.pull.text)
    report.observations.append(Observation("run-stopped", {"cause": cause, "remedy": error.remedy}))
    return report.build()
