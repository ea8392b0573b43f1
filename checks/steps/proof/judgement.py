"""Adds the `proof-` findings to the report of a bug fix, with advice on where to add a test and how to try it."""

import posixpath
import re
import shlex
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from checks.context import RunContext
from checks.core.change import Commit
from checks.python.interpreter import Interpreter
from checks.runner.invocation import PytestInvocation
from checks.steps.lint.review import checklist_reason
from checks.steps.proof.findings import FixDetails, review_proof
from checks.steps.proof.fix_title import is_fix
from checks.steps.proof.source_under_test import SourceUnderTest
from checks.steps.report_builder import ReportBuilder

_MAX_LOCATIONS = 3
_MIN_FILE_NAME_SIMILARITY = 0.85  # on difflib's scale from 0 to 1
# Matches the commit trailer `No-Test: it needs two hosts`, which may continue on indented lines.
_NO_TEST_TRAILER = re.compile(r"^No-Tests?:[ \t]*(?P<reason>\S.*(?:\n[ \t]+\S.*)*)", re.IGNORECASE | re.MULTILINE)


def judge_proof(report: ReportBuilder, context: RunContext, interpreter: Interpreter | None = None) -> None:
    """Judge `report.proof` and `report.undoing`. The bot has no `interpreter`, so its advice just says `python`."""
    source = SourceUnderTest(context)
    if not is_fix(context.pull_request.title) or not source.behavioural_files:
        report.undoing = None
        return

    locations = []
    for file in source.behavioural_files[:_MAX_LOCATIONS]:
        locations.append((file.path, source.first_changed_line(file)))
    fix = FixDetails(locations)
    if report.undoing:
        # The paths may come from a CI job's report, which is not trusted, so only the project's files are kept.
        test_files = [path for path in report.undoing.files if path in context.project.files]
        candidate_files = test_files or sorted(context.project.test_modules)
        interpreter = interpreter or Interpreter(Path("python"), context.project)
        fix = FixDetails(
            locations,
            suggested_test_file=_suggest_test_file(source.behavioural_files[0].path, candidate_files),
            reproduce_command=_reproduce_command(source, report.undoing.suite, test_files, interpreter),
            no_test_reason=checklist_reason(context) or _trailer_reason(context.change.commits),
        )
    report.observations += review_proof(report.proof, report.undoing, fix)


def _trailer_reason(commits: Sequence[Commit]) -> str | None:
    for commit in commits:
        trailer = _NO_TEST_TRAILER.search(commit.body)
        if trailer:
            return " ".join(trailer["reason"].split())
    return None


def _suggest_test_file(source_path: str, test_files: Sequence[str]) -> str | None:
    """Return the test file that is named after a module, such as `test_cart.py` for `cart.py`, or else the first."""
    paths_by_name: dict[str, str] = {}
    for path in test_files:
        paths_by_name.setdefault(posixpath.basename(path), path)
    expected_name = f"test_{Path(source_path).stem.lstrip('_')}.py"
    similar_names = get_close_matches(expected_name, paths_by_name, n=1, cutoff=_MIN_FILE_NAME_SIMILARITY)
    if similar_names:
        return paths_by_name[similar_names[0]]
    return test_files[0] if test_files else None


def _reproduce_command(
    source: SourceUnderTest, suite_name: str | None, test_files: Sequence[str], interpreter: Interpreter
) -> str | None:
    """Return a shell command that takes the fix out of the working tree, runs the tests, and puts the fix back.

    The patch is kept in a file meanwhile, so that the fix is not lost if the command is interrupted.
    """
    suites = source.context.policy.suites
    if suite_name is None or suite_name not in suites or not test_files:
        return None
    suite = suites[suite_name]
    reverted_paths = []
    for file in source.files:
        reverted_paths.append(file.path)
        if file.old_path:
            reverted_paths.append(file.old_path)

    merge_base = f"{source.context.change.merge_base:.10}"
    save_patch = f'git diff-index -p --binary {merge_base} -- {shlex.join(reverted_paths)} > "$p"'
    run_tests = PytestInvocation(interpreter, suite_name, suite, suite.env).rerun_command(test_files)
    return f'p=$(mktemp); {save_patch} && git apply -R "$p" && {{ {run_tests}; git apply "$p"; }}'
