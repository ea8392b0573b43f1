"""Decides whether a fix has a regression test, and tells the author where to add one."""

import posixpath
import shlex
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from checks.context import RunContext
from checks.python.interpreter import Interpreter
from checks.runner.invocation import PytestInvocation
from checks.steps.lint.review import checklist_reason
from checks.steps.proof.review import Claim, is_fix, review_proof, trailer_reason
from checks.steps.proof.source_under_test import SourceUnderTest
from checks.steps.report_builder import ReportBuilder

_MOST_PLACES = 3


def judge_proof(report: ReportBuilder, context: RunContext, interpreter: Interpreter | None = None) -> None:
    subject = SourceUnderTest(context)
    if not is_fix(context.pull_request.title) or not subject.behavioural_files:
        report.undoing = None
        return
    places = [(file.path, subject.first_changed_line(file)) for file in subject.behavioural_files[:_MOST_PLACES]]
    covering = [path for path in report.undoing.files if path in context.project.files] if report.undoing else []
    command = _command(report, subject, covering, interpreter or Interpreter(Path("python"), context.project))
    excuse = (checklist_reason(context) or trailer_reason(context.change.commits)) if report.undoing else None
    claim = Claim(places, _nearest(places[0][0], covering or sorted(context.project.test_modules)), command, excuse)
    report.observations += review_proof(report.proof, report.undoing, claim)


def _nearest(source: str, tests: Sequence[str]) -> str | None:
    """The one that is named after the module, or else the first."""
    names = {posixpath.basename(path): path for path in reversed(tests)}
    named = get_close_matches(f"test_{Path(source).stem.lstrip('_')}.py", names, 1, cutoff=0.85)
    return names[named[0]] if named else next(iter(tests), None)


def _command(
    report: ReportBuilder, subject: SourceUnderTest, tests: Sequence[str], interpreter: Interpreter
) -> str | None:
    """It takes the change out of the working tree and puts it back, and the patch stays on disk meanwhile."""
    name = report.undoing.suite if report.undoing else None
    if not name or not tests or not (suite := report.settings.policy.suites.get(name)):
        return None
    paths = shlex.join(path for file in subject.files for path in (file.path, file.old_path) if path)
    diff = f"git diff-index -p --binary {subject.context.change.merge_base:.10}"
    pytest = PytestInvocation(interpreter, name, suite, suite.env).rerun_command(tests)
    return f'p=$(mktemp); {diff} -- {paths} > "$p" && git apply -R "$p" && {{ {pytest}; git apply "$p"; }}'
