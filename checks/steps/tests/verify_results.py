"""Checks the suite results that CI jobs reported against the base branch's plan and policy. Only the bot does this.

A job runs under the pull request's own policy, which its author may have weakened. So a reported failure is always
accepted, but a reported pass counts only if the job ran everything that the base branch's policy asks for.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from checks.context import RunContext
from checks.core.messages import MessageCatalog, NameList
from checks.core.observation import Observation
from checks.core.paths import is_within
from checks.core.report import LeftOut, Report, SuiteResult
from checks.core.suite_jobs import jobs_of_suite
from checks.core.test_id import TestId
from checks.python.interpreter import Interpreter
from checks.runner.invocation import PytestInvocation
from checks.selection.suites import SuitePlan
from checks.steps.ci_results import CiResults, WaitingReason, copy_finding, findings_to_copy
from checks.steps.tests.combine_jobs import combined_result, missing_jobs
from checks.steps.tests.observations import collection_advice_key
from checks.steps.tests.placement import SuitePlacement
from checks.steps.tests.policy import TestsKeys
from checks.steps.tests.quarantine import is_quarantined
from checks.steps.tests.results import TestResults
from checks.steps.tests.rules import RULES
from checks.steps.tests.suite_result import planned_result

_MAX_FINDINGS_PER_REPORT = 100


def verify_results(context: RunContext, plan: SuitePlan, ci: CiResults) -> TestResults:
    """Return one result for each suite that the plan selects or that a job reported."""
    expected_suites = {choice.name: planned_result(context, SuitePlacement(choice, None)) for choice in plan.selected}
    reports = [_apply_base_tolerance(context, report) for report in ci.counted_reports]
    reported_suites: dict[str, list[SuiteResult]] = {}
    for report in reports:
        for suite in report.suites:
            reported_suites.setdefault(suite.name, []).append(suite)

    say = context.settings.say
    results = TestResults.for_plan(plan, say)
    results.omits_needed_suites = any(name in ci.skipped_suites for name in expected_suites)
    results.suites_left_out = [suite for suite in results.suites_left_out if suite.name not in reported_suites]
    for name in dict.fromkeys([*expected_suites, *reported_suites]):
        if name in ci.skipped_suites:
            reason = say("reason.waived", user=ci.skipped_suites[name])
            results.suites_left_out.append(LeftOut(name=name, reason=reason))
        elif name not in reported_suites:
            _add_unreported_suite(results, context, expected_suites[name], ci.waiting_reason)
        elif name not in expected_suites:
            results.suites.append(
                _accepted_result(context, combined_result(reported_suites[name]), say("reason.added"))
            )
        else:
            _add_reported_suite(results, context, ci, expected_suites[name], reported_suites[name])
    for report in reports:
        results.ci_observations += _copy_findings(context, report)
    return results


def _add_unreported_suite(
    results: TestResults, context: RunContext, expected: SuiteResult, waiting_reason: WaitingReason | None
) -> None:
    say = context.settings.say
    if _is_newer_than_branch(context, expected.name):
        results.suites_left_out.append(LeftOut(name=expected.name, reason=say("reason.not-yet")))
    elif waiting_reason:
        results.suites.append(_pending_result(expected, waiting_reason, say))
    else:
        results.suites.append(expected.model_copy(update={"status": "skipped"}))
        results.ci_observations.append(Observation("tests-missing", {"suite": expected.name}))


def _add_reported_suite(
    results: TestResults, context: RunContext, ci: CiResults, expected: SuiteResult, job_results: list[SuiteResult]
) -> None:
    reported = combined_result(job_results)
    expected_jobs = jobs_of_suite(expected.name, context.policy.suites[expected.name])
    variants = dict.fromkeys(job.variant for job in expected_jobs if job.variant and ci.knows_job_names)
    missing = missing_jobs(expected.name, job_results, variants)
    shortfall = None
    if missing and reported.status in ("failed", "error"):
        results.omits_needed_suites = True
    elif missing and ci.waiting_reason:
        results.suites.append(_pending_result(expected, ci.waiting_reason, context.settings.say))
        return
    elif missing:
        shortfall = Observation(
            "tests-missing",
            {"suite": expected.name, "jobs": NameList(missing)},
            case="jobs",
            fix="tests-missing.fix-jobs",
        )
    else:
        shortfall = _find_shortfall(context, expected, reported, {result.device for result in job_results})

    if reported.status == "skipped" and all(result.status == "passed" for result in job_results) and not missing:
        facts = {"suite": expected.name, "count": reported.skipped}
        results.ci_observations.append(Observation("tests-skipped", facts, case="jobs"))
    if shortfall:
        results.suites.append(expected.model_copy(update={"status": "skipped"}))
        results.ci_observations.append(shortfall)
    else:
        results.suites.append(_accepted_result(context, reported, expected.reason))


def _pending_result(expected: SuiteResult, waiting_reason: WaitingReason, say: MessageCatalog) -> SuiteResult:
    """Return the entry of a suite whose job has yet to report. If the job is not even running, the entry says why."""
    if waiting_reason == "running":
        return expected
    clauses = [expected.reason, say(f"reason.{waiting_reason}")]
    return expected.model_copy(update={"reason": say("list.clauses").join(clauses)})


def _apply_base_tolerance(context: RunContext, report: Report) -> Report:
    """Return a job's report in which the failures that the base branch's policy does not tolerate count as failed."""
    tolerates_base_failures = TestsKeys.of(context.policy).tolerate_base_failures
    suites = []
    for suite in report.suites:
        tolerated = []
        failed = list(suite.failed)
        for test in suite.tolerated:
            is_tolerated_base_failure = tolerates_base_failures and test in suite.failed_on_base
            if is_tolerated_base_failure or is_quarantined(test, context.policy, context.project.root):
                tolerated.append(test)
            else:
                failed.append(test)
        suites.append(suite.model_copy(update={"tolerated": tolerated, "failed": failed}))
    findings = report.findings
    if not any(suite.tolerated for suite in suites):
        findings = [finding for finding in findings if finding.rule != "tests-tolerated"]
    return report.model_copy(update={"suites": suites, "findings": findings})


def _is_newer_than_branch(context: RunContext, suite_name: str) -> bool:
    """Return whether the base branch gained this suite after the pull request's branch was created.

    That is the case if the branch has none of the suite's files, and the pull request did not remove them.
    """
    project = context.project
    target_paths = [TestId(target).path for target in project.suite_targets[suite_name]]
    if not target_paths or project.suite_files[suite_name]:
        return False
    removed_paths = [path for path in context.change.paths if path not in project.files]
    for target_path in target_paths:
        has_wildcard = "*" in target_path or "?" in target_path  # any removed file might have matched it
        if any(has_wildcard or is_within(path, target_path) for path in removed_paths):
            return False
    return True


def _find_shortfall(
    context: RunContext, expected: SuiteResult, reported: SuiteResult, devices: set[str | None]
) -> Observation | None:
    """Return an observation if the job did not run the suite, or passed it with less than the policy asks for."""
    policy = context.policy
    if reported.status == "planned":
        return Observation("tests-missing", {"suite": expected.name})
    if reported.status != "passed":
        return None

    expected_files = {TestId(test).path for test in expected.tests}
    reported_files = {TestId(test).path for test in reported.tests}
    omitted_files = sorted(expected_files.difference(reported_files, reported.excused))
    if omitted_files:
        return Observation("tests-missing", {"suite": expected.name, "tests": NameList(omitted_files)}, case="narrowed")
    if policy.select == "suites" and not reported.whole:
        return Observation("tests-missing", {"suite": expected.name}, case="at-risk")

    hardware = policy.suites[expected.name].hardware
    if hardware is None or devices == {hardware.label}:
        return None
    if hardware.required or policy.device(hardware.label).runners:
        return Observation("tests-missing", {"suite": expected.name, "label": hardware.label.upper()}, case="device")
    return None


def _accepted_result(context: RunContext, reported: SuiteResult, reason: str) -> SuiteResult:
    """Return a job's result with the bot's own reason and rerun command.

    A reader may paste the command into a shell, so the one that the job wrote is never shown.
    """
    suite = context.policy.suites.get(reported.name)
    rerun_command = None
    if suite and reported.failed:
        interpreter = Interpreter(Path("python"), context.project)
        rerun_command = PytestInvocation(interpreter, reported.name, suite, suite.env).rerun_command(reported.failed)
    status = "failed" if reported.failed and reported.status != "error" else reported.status
    return reported.model_copy(update={"reason": reason, "rerun": rerun_command, "status": status})


def _copy_findings(context: RunContext, report: Report) -> Iterator[Observation]:
    """Yield a job's findings about its tests, and make sure that a failed suite has at least one error."""
    findings = findings_to_copy(report, RULES)[:_MAX_FINDINGS_PER_REPORT]
    failed_suites = [suite for suite in report.suites if suite.failed or suite.status in ("failed", "error")]
    # A finding does not record its suite, which some advice names. But a job normally runs only one.
    likely_suites = failed_suites or report.suites
    suite_name = likely_suites[0].name if likely_suites else ""
    for finding in findings:
        observation = copy_finding(context, finding, suite=suite_name)
        if finding.rule == "tests-collection":
            observation = replace(observation, fix=collection_advice_key(finding.message))
        yield observation

    # The pull request's own policy may have turned off the rules that report failures.
    if not any(RULES[finding.rule].level == "error" for finding in findings):
        for suite in failed_suites:
            yield Observation("tests-failed", {"suite": suite.name}, case="suite")
