"""Reaches the bot's verdict on a pull request from the reports of its CI jobs, without running any of its code."""

from collections.abc import Mapping, Sequence
from functools import partial

from checks import pipeline
from checks.bot.artifacts import HeadReports, find_baseline, is_measurement_report, read_head_reports
from checks.bot.ci.job_names import to_suite_name
from checks.bot.ci.jobs import CommitChecks
from checks.bot.gates import check_gates
from checks.bot.github.errors import GitHubError
from checks.bot.pull_request_context import PullRequestContext
from checks.bot.state import BotState
from checks.core.errors import CannotCheck
from checks.core.observation import Observation
from checks.core.report import Report
from checks.core.workflow_names import TESTS_WORKFLOW, WORKFLOWS_FOLDER
from checks.steps.ci_results import CiResults
from checks.steps.report_builder import ReportBuilder


def judge_pull_request(
    context: PullRequestContext,
    checks: CommitChecks,
    state: BotState,
    skips: Mapping[str, str],
    given_reports: Sequence[Report] | None,
) -> Report:
    """Return the report that the bot publishes.

    `skips` maps each name in a `/skip-ci` to the maintainer who gave it. `given_reports` come from the command line,
    and replace the artifacts of the tests workflow.
    """
    settings_error = context.loaded_settings.error
    if settings_error:
        return report_for_error(context, settings_error)
    try:
        gate_observations = check_gates(context)
        ci_results = _read_ci_results(context, checks, state, skips, given_reports)
        return pipeline.run_on_ci_results(context.run_context, ci_results, gate_observations)
    except GitHubError:
        raise  # an outage must leave the published verdict as it is
    except CannotCheck as error:
        return report_for_error(context, error)


def report_for_error(context: PullRequestContext, error: CannotCheck) -> Report:
    """Return a failing report, so that a change which cannot be checked neither stays green nor stays pending."""
    # The clone's temporary paths mean nothing to the reader, and would make the comment differ in every run.
    cause = error.cause
    for work_tree in (context.settings.top, context.clone.head_tree.top):
        cause = cause.replace(f"{work_tree}/", "").replace(str(work_tree), ".")

    report = ReportBuilder(context.settings, context.pull_request.text)
    report.observations.append(Observation("run-stopped", {"cause": cause, "remedy": error.remedy}))
    return report.build()


def _read_ci_results(
    context: PullRequestContext,
    checks: CommitChecks,
    state: BotState,
    skips: Mapping[str, str],
    given_reports: Sequence[Report] | None,
) -> CiResults:
    has_tests_workflow = (context.settings.top / WORKFLOWS_FOLDER / TESTS_WORKFLOW).is_file()
    if given_reports is None and has_tests_workflow:
        head = read_head_reports(context, checks)
    else:
        head = HeadReports(list(given_reports or ()))

    model_review = state.model_review
    return CiResults(
        [report for report in head.reports if not is_measurement_report(report)],
        [report for report in head.reports if is_measurement_report(report)],
        expects_reports=has_tests_workflow or given_reports is not None,
        waiting_reason=head.waiting_reason,
        skipped_suites=_skipped_suites(context, head.reports, skips),
        find_baseline=partial(find_baseline, context),
        earlier_assist=model_review.assist if model_review else None,
        earlier_assist_findings=model_review.findings if model_review else (),
    )


def _skipped_suites(context: PullRequestContext, reports: Sequence[Report], skips: Mapping[str, str]) -> dict[str, str]:
    """Return the suites among the skipped jobs, each with the maintainer who skipped it."""
    suite_names = set(context.settings.policy.suites)
    for report in reports:
        suite_names.update(suite.name for suite in report.suites)

    skipped = {}
    for job_name, maintainer in skips.items():
        for suite_name in suite_names:
            if to_suite_name(job_name) == suite_name.lower():
                skipped[suite_name] = maintainer
    return skipped
