"""Runs pytest in a subprocess, and follows its progress until it ends."""

import errno
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from checks.runner.build_result import EndedProcess, build_result
from checks.runner.events import RunState
from checks.runner.invocation import PytestInvocation
from checks.runner.isolation import run_files_apart
from checks.runner.process import signal_group
from checks.runner.progress import ShowProgress
from checks.runner.pytest_result import PytestResult
from checks.runner.start_pytest import LOG_FILE, start_pytest
from checks.runner.tracer import Tracer
from checks.standalone.paddock_checks_plugin.protocol import EVENTS_FILE, STACKS_FILE

_POLL_SECONDS = 0.1
_STACK_DUMP_SECONDS = 0.2
_MAX_LOG_BYTES = 1024 * 1024
_MIN_FREE_BYTES = 64 * 1024

WaitForExit = Callable[[float], int | None]
"""Waits for up to some seconds. It returns the exit code, or None if the process is still running."""


def run_pytest(
    invocation: PytestInvocation,
    run_folder: Path,
    tracer: Tracer | None,
    show_progress: ShowProgress,
    meanwhile: Callable[[], None] = lambda: None,
) -> PytestResult:
    """Run a suite until it ends or times out, and call `meanwhile` whenever pytest has started.

    `run_folder` must be empty. With a `tracer`, the run's coverage is recorded.
    """
    run = partial(_run_process, run_folder=run_folder, tracer=tracer, show_progress=show_progress, meanwhile=meanwhile)
    return run_files_apart(invocation, run) if invocation.suite.isolate else run(invocation)


def _run_process(
    invocation: PytestInvocation,
    run_folder: Path,
    tracer: Tracer | None,
    show_progress: ShowProgress,
    meanwhile: Callable[[], None],
) -> PytestResult:
    """An earlier process may have used `run_folder`. What it recorded stays there, except for its output."""
    (run_folder / LOG_FILE).unlink(missing_ok=True)
    (run_folder / EVENTS_FILE).touch()
    (run_folder / STACKS_FILE).touch()
    state = RunState(run_folder / EVENTS_FILE, invocation.interpreter.project)

    def follow(process: subprocess.Popen[bytes]) -> EndedProcess:
        ended = follow_run(partial(_wait_for_exit, process), state, run_folder, invocation.suite.timeout, show_progress)
        if ended.exit_code is None:
            signal_group(process.pid, "SIGUSR2")  # the plugin answers by writing the stack of every thread
            time.sleep(_STACK_DUMP_SECONDS)
        return ended

    # `meanwhile` keeps the main thread, which is the one that Ctrl-C interrupts. The other thread ends with pytest.
    with ThreadPoolExecutor(max_workers=1) as follower, start_pytest(invocation, run_folder, tracer) as process:
        following = follower.submit(follow, process)
        meanwhile()
        ended = following.result()

    ended = replace(ended, log=_read_tail(run_folder / LOG_FILE), stacks=_read_tail(run_folder / STACKS_FILE))
    return build_result(state, ended, invocation.enforce_cov_fail_under)


def follow_run(
    wait_for_exit: WaitForExit, state: RunState, run_folder: Path, timeout: float, show_progress: ShowProgress
) -> EndedProcess:
    """Keep `state` up to date until the process ends or the time is up. The result lacks the process's output."""
    started = time.monotonic()
    exit_code = None
    while exit_code is None and time.monotonic() - started < timeout:
        exit_code = wait_for_exit(_POLL_SECONDS)
        _require_free_space(run_folder)
        state.read_new_events()
        show_progress(state)
    return EndedProcess(exit_code, time.monotonic() - started)


def _wait_for_exit(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None


def _require_free_space(folder: Path) -> None:
    """Raise OSError if the disk is full. Tests then fail and events are lost, which must not pass for a result."""
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < _MIN_FREE_BYTES:  # some file systems report a size of zero
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def _read_tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _MAX_LOG_BYTES))
        return file.read().decode(errors="replace")
