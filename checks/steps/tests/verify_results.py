"""Checks the suite results that CI jobs reported against the base branch's plan and policy."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from checks.context import RunContext
from checks.core.messages import NameList
from checks.core.observation import Observation
from checks.core.paths import is_within
from checks.core.report import LeftOut, Report, SuiteResult
from checks.core.test_id import TestId
from checks.python.interpreter import Interpreter
from checks.runner.invocation import PytestInvocation
from checks.selection.suites import SuitePlan
from checks.steps.ci_results import CiResults, copy_finding, findings_to_copy
from checks.steps.tests.placement import SuitePlacement, planned_result
from checks.steps.tests.policy import TestsKeys
from checks.steps.tests.results import TestResults
from checks.steps.tests.review import collection_fix, is_quarantined
from checks.steps.tests.rules import RULES

_MOST_FINDINGS = 100  # of one report


def verify_results(context: RunContext, plan: SuitePlan, ci: CiResults) -> TestResults:
    say = context.settings.say
    expected = {choice.name: planned_result(context, SuitePlacement(choice, None)) for choice in plan.selected}
    reports = [_under_our_policy(context, report) for report in ci.counted_reports]
    reported = {suite.name: suite for report in reports for suite in report.suites}

    results = TestResults.for_plan(plan, say)
    results.omits_needed_suites = any(name in ci.skipped_suites for name in expected)
    results.suites_left_out = [suite for suite in results.suites_left_out if suite.name not in reported]
    for name in dict.fromkeys([*expected, *reported]):
        if name in ci.skipped_suites:
            results.suites_left_out.append(
                LeftOut(name=name, reason=say("reason.waived", user=ci.skipped_suites[name]))
            )
        elif name not in reported and _is_yet_to_come(context, name):
            results.suites_left_out.append(LeftOut(name=name, reason=say("reason.not-yet")))
        elif name not in reported and ci.waiting_reason:
            clauses = [expected[name].reason]
            if ci.waiting_reason != "running":
                clauses.append(say(f"reason.{ci.waiting_reason}"))
            results.suites.append(expected[name].model_copy(update={"reason": say("list.clauses").join(clauses)}))
        elif name in expected and (flaw := _flaw(context, expected[name], reported.get(name))):
            results.suites.append(expected[name].model_copy(update={"status": "skipped"}))
            results.ci_observations.append(flaw)
        else:
            reason = expected[name].reason if name in expected else say("reason.added")
            results.suites.append(_believed(context, reported[name], reason))
    for report in reports:
        results.ci_observations += _copy_findings(context, report)
    return results


def _under_our_policy(context: RunContext, report: Report) -> Report:
    """Counts as failed the tests that only the change's own policy tolerates."""
    policy, suites = context.policy, []
    for suite in report.suites:
        tolerated, failed = [], list(suite.failed)
        for test in suite.tolerated:
            on_base = TestsKeys.of(policy).tolerate_base_failures and test in suite.failed_on_base
            if on_base or is_quarantined(test, policy, context.project.root):
                tolerated.append(test)
            else:
                failed.append(test)
        suites.append(suite.model_copy(update={"tolerated": tolerated, "failed": failed}))
    findings = report.findings
    if not any(suite.tolerated for suite in suites):
        findings = [finding for finding in findings if finding.rule != "tests-tolerated"]
    return report.model_copy(update={"suites": suites, "findings": findings})


def _is_yet_to_come(context: RunContext, suite: str) -> bool:
    """Whether the base gained the suite after the branch began: it has no files, and the change took none away."""
    places = [TestId(target).path for target in context.project.suite_targets[suite]]
    gone = [path for path in context.change.paths if path not in context.project.files]
    wild = any("*" in place or "?" in place for place in places)
    taken = any(wild or is_within(path, place) for path in gone for place in places)
    return bool(places) and not context.project.suite_files[suite] and not taken


def _flaw(context: RunContext, due: SuiteResult, told: SuiteResult | None) -> Observation | None:
    """Why a result is not that of the suite which our policy asks for. A failure is believed in any case."""
    policy, facts = context.policy, {"suite": due.name}
    if told is None or told.status == "planned":
        return Observation("tests-missing", facts)
    if told.status != "passed":
        return None
    if lacking := sorted(
        {TestId(test).path for test in due.tests} - {*(TestId(test).path for test in told.tests), *told.excused}
    ):
        return Observation("tests-missing", {**facts, "tests": NameList(lacking)}, "narrowed")
    if policy.select == "suites" and not told.whole:
        return Observation("tests-missing", facts, "at-risk")
    hardware = policy.suites[due.name].hardware
    if hardware and told.device != hardware.label and (hardware.required or policy.device(hardware.label).runners):
        return Observation("tests-missing", {**facts, "label": hardware.label.upper()}, "device")
    return None


def _believed(context: RunContext, told: SuiteResult, reason: str) -> SuiteResult:
    """A reader may paste the command to rerun into a shell, so it is never the one that was handed over."""
    suite, rerun = context.policy.suites.get(told.name), None
    if suite and told.failed:
        python = Interpreter(Path("python"), context.project)
        rerun = PytestInvocation(python, told.name, suite, suite.env).rerun_command(told.failed)
    status = "failed" if told.failed and told.status != "error" else told.status
    return told.model_copy(update={"reason": reason, "rerun": rerun, "status": status})


def _copy_findings(context: RunContext, report: Report) -> Iterator[Observation]:
    findings = findings_to_copy(report, RULES)[:_MOST_FINDINGS]
    failed_suites = [suite for suite in report.suites if suite.failed or suite.status in ("failed", "error")]
    suite_name = next((suite.name for suite in (*failed_suites, *report.suites)), "")
    for finding in findings:
        observation = copy_finding(context, finding, suite=suite_name)
        if finding.rule == "tests-collection":
            observation = replace(observation, fix=collection_fix(finding.message))
        yield observation
    # The job ran under the pull request's own policy, which may have turned off the rules that report failures.
    if not any(RULES[finding.rule].level == "error" for finding in findings):
        for suite in failed_suites:
            yield Observation("tests-failed", {"suite": suite.name}, "suite")
