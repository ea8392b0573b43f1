"""Reaches the bot's verdict on a pull request from the reports of its CI jobs, without running any of its code."""

from collections.abc import Mapping, Sequence
from functools import partial

from checks import pipeline
from checks.bot.artifacts import HeadReports, find_baseline, is_measurement_report, read_head_reports
from checks.bot.ci.job_names import SETUP_SKIP, to_suite_name
from checks.bot.ci.jobs import CommitChecks
from checks.bot.commit_context import CommitContext
from checks.bot.failure_history import with_failure_history
from checks.bot.gates import check_gates
from checks.bot.github.errors import GitHubError
from checks.bot.pull_request_context import PullRequestContext
from checks.bot.required_check import has_published_pass
from checks.bot.state import BotState
from checks.bot.tested_merge import select_tested_files, with_lines_of_head
from checks.core.errors import CannotCheck
from checks.core.messages import NameList
from checks.core.observation import Observation
from checks.core.policy import POLICY_FILE
from checks.core.report import Report
from checks.core.workflow_names import TESTS_WORKFLOW, WORKFLOWS_FOLDER
from checks.steps.ci_results import CiResults
from checks.steps.report_builder import ReportBuilder

_TESTS_WORKFLOW_PATH = f"{WORKFLOWS_FOLDER}/{TESTS_WORKFLOW}"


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
        return _judge(context, checks, state, skips, given_reports)
    except GitHubError:
        raise  # an outage must leave the published verdict as it is
    except CannotCheck as error:
        return report_for_error(context, error)


def report_for_error(context: CommitContext, error: CannotCheck) -> Report:
    """Return a failing report, so that a change which cannot be checked neither stays green nor stays pending."""
    # The clone's temporary paths mean nothing to the reader, and would make the comment differ in every run.
    cause = error.cause
    for work_tree in (context.settings.top, context.clone.head_tree.top):
        cause = cause.replace(f"{work_tree}/", "").replace(str(work_tree), ".")

    report = ReportBuilder(context.settings, context.text)
    report.observations.append(Observation("run-stopped", {"cause": cause, "remedy": error.remedy}))
    return report.build()


def missing_setup_files(context: CommitContext) -> list[str]:
    """Return what the base branch lacks for its pull requests to be tested and judged."""
    missing = [] if context.settings.found_policy.file else [POLICY_FILE]
    return missing + ([] if (context.settings.top / _TESTS_WORKFLOW_PATH).is_file() else [_TESTS_WORKFLOW_PATH])


def _judge(
    context: PullRequestContext,
    checks: CommitChecks,
    state: BotState,
    skips: Mapping[str, str],
    given_reports: Sequence[Report] | None,
) -> Report:
    observations = check_gates(context)  # these look at the bot's own merge, whatever the jobs say they tested
    missing_files = missing_setup_files(context) if given_reports is None else []
    if missing_files and SETUP_SKIP not in map(str.lower, skips):
        observations.append(
            Observation("setup-missing", {"branch": context.base_ref, "files": NameList(missing_files)})
        )

    reads_artifacts = given_reports is None and _TESTS_WORKFLOW_PATH not in missing_files
    head = read_head_reports(context, checks) if reads_artifacts else HeadReports(list(given_reports or ()))
    keeps_earlier_pass = head.have_expired and has_published_pass(context, checks)
    if keeps_earlier_pass:
        observations.append(Observation("results-expired"))
    run_context, reports = select_tested_files(context, [] if keeps_earlier_pass else head.reports)

    model_review = state.model_review
    ci_results = CiResults(
        [report for report in reports if not is_measurement_report(report)],
        [report for report in reports if is_measurement_report(report)],
        expects_reports=(reads_artifacts or given_reports is not None) and not keeps_earlier_pass,
        knows_job_names=reads_artifacts,
        waiting_reason=head.waiting_reason,
        skipped_suites=_skipped_suites(context, reports, skips),
        find_baseline=partial(find_baseline, context, run_context.change),
        earlier_assist=model_review.assist if model_review else None,
        earlier_assist_findings=model_review.findings if model_review else (),
    )
    report = with_lines_of_head(context, pipeline.run_on_ci_results(run_context, ci_results, observations))
    return with_failure_history(context, report) if reads_artifacts else report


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
