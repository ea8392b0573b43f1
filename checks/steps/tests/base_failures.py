"""Finds the failed tests that also fail without the change, by running them on the base commit's files.

The *head* is the working tree with the change, and the *base* is the merge base. The policy may tolerate a failure that
the base has too, so the comparison is strict: the same statement must raise the same error in the same test, while the
same selection of tests runs.
"""

import re
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher

from checks.context import RunContext
from checks.core.languages import is_compiled
from checks.core.test_id import TestId
from checks.python.project import matches_file_pattern
from checks.runner.invocation import TestFilter
from checks.runner.pytest_result import PytestResult, TestFailure
from checks.runner.variants import SuiteRun, VariantRunner
from checks.selection.suites import DEPENDENCY_FILES
from checks.steps.tests.policy import TestsKeys

# The parts of an error message that differ from run to run.
_VARYING_TEXT = re.compile(
    r"(?P<address>0x[0-9a-f]+)"  # `0x7f3a` in `<Cart object at 0x7f3a>`
    r"|(?P<absolute_folder>(?<![\w.])(?:[/\\][^\s/\\]+)+[/\\])"  # `/tmp/pytest-3/` in `/tmp/pytest-3/out.txt`
)


def find_failures_on_base(
    suite_run: SuiteRun, failed_tests: Sequence[TestId], context: RunContext, variants: VariantRunner
) -> set[TestId]:
    """Return the run's failed tests that fail in the same way on the base. The set is empty if that cannot be told."""
    if not failed_tests or not _can_recreate_base(context) or not variants.may_run():
        return set()
    head_failures = suite_run.result.failures
    base_files = variants.scratch.base_contents(context.change.files)
    if not TestsKeys.of(context.policy).tolerate_base_failures:
        # Only a label depends on the answer, so a quick run of the failed tests decides whether the long one is needed.
        quick_result = variants.run(suite_run, base_files, TestFilter.of(failed_tests), suite_run.experiment_timeout)
        if not _matching_failures(head_failures, quick_result, context):
            return set()
    base_result = variants.run(suite_run, base_files, suite_run.invocation.test_filter, suite_run.rerun_timeout)
    return _matching_failures(head_failures, base_result, context)


def _can_recreate_base(context: RunContext) -> bool:
    """Return False if the change touches something that the scratch copy cannot take back to the base.

    The copy keeps the head's installed packages, submodules and symbolic links, and its build products unless the
    policy has a `build` command.
    """
    for file in context.change.files:
        is_link_or_submodule = file.status != "added" and not file.old_blob
        stays_built = is_compiled(file.path) and context.build is None
        if is_link_or_submodule or stays_built or matches_file_pattern(file.path, DEPENDENCY_FILES):
            return False
    return context.change.merge_base is not None


def _matching_failures(
    head_failures: Collection[TestFailure], base_result: PytestResult, context: RunContext
) -> set[TestId]:
    if base_result.shadowed_imports:  # the tests did not run the base's code
        return set()
    base_failures = {failure.test: failure for failure in base_result.failures if not failure.is_collection_error}
    matching = set()
    for on_head in head_failures:
        on_base = base_failures.get(on_head.test)
        if on_base and _is_same_error(on_head, on_base) and _is_same_statement(on_head, on_base, context):
            matching.add(on_head.test)
    return matching


def _is_same_error(on_head: TestFailure, on_base: TestFailure) -> bool:
    """Return whether both failures were raised in one file with one message, apart from addresses and folders."""
    if on_head.path != on_base.path:
        return False
    return _VARYING_TEXT.sub("", on_head.message) == _VARYING_TEXT.sub("", on_base.message)


def _is_same_statement(on_head: TestFailure, on_base: TestFailure, context: RunContext) -> bool:
    """Return whether two failures in one file were raised by the same line, which the change may have moved."""
    changed_file = next((file for file in context.change.files if file.path == on_head.path), None)
    if changed_file is None or on_head.line is None or on_base.line is None:
        return on_head.line == on_base.line
    base_lines = context.old_source(changed_file).split("\n")
    head_lines = context.project.source(changed_file.path).split("\n")
    # Each block is a run of unchanged lines. Its starts count from zero, whereas line numbers count from one.
    for base_start, head_start, size in SequenceMatcher(None, base_lines, head_lines).get_matching_blocks():
        if base_start < on_base.line <= base_start + size:
            return on_head.line - head_start == on_base.line - base_start
    return False
