"""Works out how a pytest run ended, from the plugin's events, the exit code and pytest's output.

No single source is enough. A test can end the process with status 0, a plugin can fail a run in which every test
passed, and pytest calls no hook when it cannot import a `conftest.py`.
"""

import re
import signal
from collections import Counter
from dataclasses import dataclass
from enum import IntEnum

from checks.core.test_id import TestId
from checks.runner.events import RunState
from checks.runner.pytest_result import Ending, PytestResult, TestFailure

_OUTPUT_LINES_SHOWN = 30
# A frame that faulthandler prints at a crash or a timeout: `  File "/app/cart.py", line 3 in total`
_FAULTHANDLER_FRAME = re.compile(r'^ +File "(?P<file>.+)", line (?P<line>\d+) in ', re.MULTILINE)
# A frame of pytest's short traceback: `shop/cart.py:3: in total`
_PYTEST_FRAME = re.compile(r"^(?P<file>\S.*?):(?P<line>\d+): in ", re.MULTILINE)
# `ImportError while loading conftest '/app/conftest.py'.`
_CONFTEST_ERROR = re.compile(r"while loading conftest '(?P<file>.+)'")
# `pytest: error: unrecognized arguments: --nonsense`. The limit keeps the search fast on very long lines.
_ARGPARSE_ERROR = re.compile(r"^.{0,99}: error: (?P<message>.*)", re.MULTILINE)
# `FAIL Required test coverage of 90% not reached. Total coverage: 80.00%`
_COV_THRESHOLD_ERROR = re.compile(r"^FAIL (?P<message>Required test coverage of .*)", re.MULTILINE)


class _ExitCode(IntEnum):
    """The members of `pytest.ExitCode` that matter here. `checks` itself does not depend on pytest."""

    OK = 0
    TESTS_FAILED = 1
    INTERRUPTED = 2
    USAGE_ERROR = 4
    NO_TESTS_COLLECTED = 5


@dataclass(frozen=True)
class EndedProcess:
    exit_code: int | None
    """None after a timeout. A negative code is the number of the signal that killed the process."""
    seconds: float
    log: str = ""
    """Everything that pytest printed."""
    stacks: str = ""
    """The stack of each thread at the timeout, or an empty string if there was no timeout."""


def build_result(state: RunState, process: EndedProcess, enforce_cov_fail_under: bool) -> PytestResult:
    diagnostics = process.stacks or process.log
    output = "\n".join(diagnostics.strip().splitlines()[-_OUTPUT_LINES_SHOWN:])
    last_error = _last_error(process.log, output)
    cov_failure = _cov_failure(process) if enforce_cov_fail_under else None

    ending: Ending
    conftest_failure = _conftest_failure(state, process, last_error, output)
    if conftest_failure:
        ending = "finished"
        failures: tuple[TestFailure, ...] = (conftest_failure,)
    else:
        ending = _ending(state, process.exit_code, missed_cov_threshold=cov_failure is not None)
        failures = tuple(state.failures.values())

    outcomes = {test: outcome for test, outcome in state.outcomes.items() if test not in state.failures}
    outcome_counts = Counter(outcomes.values())
    return PytestResult(
        ending=ending,
        exit_status=_describe_exit(process.exit_code),
        seconds=process.seconds,
        complete=ending == "finished" and state.all_tests_finished,
        passed=outcome_counts["passed"],
        skipped=outcome_counts["skipped"],
        skip_reason=state.first_skip_reason,
        deselected=state.deselected_count,
        outcomes=outcomes,
        failures=failures,
        unfinished_tests=tuple(state.running),
        seconds_by_file=state.seconds_by_file,
        location=state.first_frame_in_repository(_find_frames(_FAULTHANDLER_FRAME, diagnostics)),
        usage_error=last_error,
        output=output,
        log=process.log,
        shadowed_imports=tuple(state.shadowed_imports.values()),
        extension_modules=state.extension_modules,
        cov_failure=cov_failure,
        ignored_cov_threshold=state.ignored_cov_threshold,
        needs_untraced_run=state.needs_untraced_run,
    )


def _ending(state: RunState, exit_code: int | None, missed_cov_threshold: bool) -> Ending:
    if exit_code is None:
        return "timeout"
    if exit_code == _ExitCode.USAGE_ERROR and not state.failures:
        return "refused"
    if exit_code < 0 or not state.session_finished:
        return "crash"
    if exit_code in (_ExitCode.OK, _ExitCode.NO_TESTS_COLLECTED):
        # A test can stop the session with status 0, by calling `pytest.exit`.
        return "finished" if state.all_tests_finished and not state.running else "stopped"
    # A failure explains an error status, and with `-x` also an early end.
    if state.failures and exit_code in (_ExitCode.TESTS_FAILED, _ExitCode.INTERRUPTED, _ExitCode.USAGE_ERROR):
        return "finished"
    return "finished" if missed_cov_threshold else "stopped"


def _conftest_failure(state: RunState, process: EndedProcess, message: str, detail: str) -> TestFailure | None:
    """Return a collection error if pytest could not import a `conftest.py`, which it reports as a usage error."""
    if process.exit_code != _ExitCode.USAGE_ERROR:
        return None
    match = _CONFTEST_ERROR.search(process.log)
    if not match:
        return None
    conftest = state.repository_path(match["file"])
    innermost_first = reversed(_find_frames(_PYTEST_FRAME, process.log))
    path, line = state.first_frame_in_repository(innermost_first) or (conftest, None)
    return TestFailure(TestId(conftest), is_collection_error=True, message=message, path=path, line=line, detail=detail)


def _cov_failure(process: EndedProcess) -> str | None:
    """Return pytest-cov's message if it failed the run because coverage was below its threshold."""
    if process.exit_code != _ExitCode.TESTS_FAILED:
        return None
    messages: list[str] = _COV_THRESHOLD_ERROR.findall(process.log)
    return messages[-1].strip() if messages else None


def _last_error(log: str, output: str) -> str:
    """Return the line that most likely says why pytest gave up. Without an error line, it is the last of `output`."""
    argparse_errors: list[str] = _ARGPARSE_ERROR.findall(log)
    if argparse_errors:
        return argparse_errors[-1]
    for line in reversed(log.splitlines()):
        if line.startswith(("E ", "ERROR:")):
            return line.removeprefix("E ").strip()
    return output.rpartition("\n")[2]


def _find_frames(frame_pattern: re.Pattern[str], text: str) -> list[tuple[str, int]]:
    return [(match["file"], int(match["line"])) for match in frame_pattern.finditer(text)]


def _describe_exit(exit_code: int | None) -> str:
    if exit_code is not None and -exit_code in set(signal.Signals):
        return signal.Signals(-exit_code).name
    return f"exit {exit_code}"
