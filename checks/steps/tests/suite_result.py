"""Builds a suite's entry in the report, before the suite has run and afterwards."""

from itertools import groupby

from checks.context import RunContext
from checks.core.report import SuiteResult, SuiteStatus
from checks.core.test_id import TestId
from checks.python.project import Project
from checks.runner.pytest_result import PytestResult
from checks.runner.variants import SuiteRun
from checks.selection.suites import SuiteChoice
from checks.steps.tests.placement import SuitePlacement


def planned_result(context: RunContext, placement: SuitePlacement) -> SuiteResult:
    """Return the entry of a suite that has not run, which says why it was selected and what it will run."""
    choice = placement.choice
    return SuiteResult(
        name=choice.name,
        status="planned",
        reason=context.settings.say.render(choice.reason),
        tests=_planned_tests(choice, context.project),
        whole=choice.files is None and not context.options.pytest_args,
        excused=list(choice.excused),
        absent_hardware=placement.absent_hardware,
        shard=str(choice.shard) if choice.shard else None,
    )


def finished_result(
    context: RunContext, placement: SuitePlacement, suite_run: SuiteRun, coverage_flag: str | None
) -> SuiteResult:
    """Return the entry of a suite that has run. `coverage_flag` is None if coverage was not measured."""
    result = suite_run.result
    status = suite_status(result)
    choice = placement.choice
    deselected = result.deselected
    if choice.shard and choice.files is None:
        deselected = 0  # the other shards run those tests
    failed_tests = [failure.test for failure in result.failures]
    all_failures = result.failures + result.tolerated
    rerun_command = None
    if status in ("failed", "error"):
        tests_to_rerun = list(dict.fromkeys([*failed_tests, *result.unfinished_tests]))
        rerun_command = suite_run.invocation.rerun_command(tests_to_rerun)

    fields = dict(planned_result(context, placement))
    fields.update(
        status=status,
        passed=result.passed,
        skipped=result.skipped,
        deselected=deselected,
        failed=failed_tests,
        tolerated=[failure.test for failure in result.tolerated],
        flaky=[failure.test for failure in all_failures if failure.passed_on_retry],
        failed_on_base=[failure.test for failure in all_failures if failure.on_base],
        seconds=round(result.seconds, 2),
        device=placement.device,
        flag=coverage_flag,
        rerun=rerun_command,
    )
    # Unlike `model_copy`, validation replaces the characters in test IDs that JSON cannot hold.
    return SuiteResult.model_validate(fields)


def suite_status(result: PytestResult) -> SuiteStatus:
    """Return the status of a suite. `error` means that the run cannot show whether the tests pass."""
    if result.ending != "finished" or result.shadowed_imports:
        return "error"
    if result.cov_failure or any(not failure.is_collection_error for failure in result.failures):
        return "failed"
    if result.failures:  # only collection errors are left
        return "error"
    if result.passed or result.tolerated or result.deselected:
        return "passed"
    return "skipped" if result.skipped else "error"


def _planned_tests(choice: SuiteChoice, project: Project) -> list[str]:
    """Return what a suite will run: the path of each file that runs whole, and otherwise the IDs of its tests."""
    tests_by_file: dict[str, list[str]] = {}
    for target in project.suite_targets[choice.name]:  # the policy may name single tests
        tests_by_file.setdefault(TestId(target).path, []).append(target)
    for path, selected_tests in groupby(choice.selected, key=lambda test: TestId(test).path):  # so may `--at-risk`
        tests_by_file[path] = list(selected_tests)

    files = project.suite_files[choice.name] if choice.files_to_run is None else choice.files_to_run
    planned = []
    for path in files:
        planned += tests_by_file.get(path, [path])
    return planned
