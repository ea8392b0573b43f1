"""Starts coverage.py in every Python process of a test run, and makes it safe to end that process with SIGTERM.

coverage.py saves its data in a SIGTERM handler. `with Pool()` sends that signal to workers at any point of their lives,
including three at which a handler is not enough: while the worker is saving already, just after it was forked, and just
as it starts to wait for a lock. The first loses the worker's data, and the other two hang the tests.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib import import_module
from os import getpid, kill
from pathlib import Path
from signal import SIGTERM, getsignal, signal
from threading import current_thread, local, main_thread
from time import monotonic
from typing import Any
from weakref import WeakSet

WAKE_INTERVAL_SECONDS = 0.1


def _deferring_sigterm(method: Callable[..., Any]) -> Callable[..., Any]:
    """Hold SIGTERM back until `method` returns. The handler would end the process with its data half written."""

    @wraps(method)
    def deferring(*args: Any, **kwargs: Any) -> Any:
        if current_thread() is not main_thread() or getsignal(SIGTERM) is None:
            return method(*args, **kwargs)  # the handler could not be replaced, or not be put back
        received = []
        handler = signal(SIGTERM, lambda number, frame: received.append(number))
        try:
            return method(*args, **kwargs)
        finally:
            signal(SIGTERM, handler)
            if received:
                kill(getpid(), SIGTERM)

    return deferring


def _block_sigterm_during_fork() -> None:
    """Python drops a handled signal that reaches a child just after the fork, and the parent then waits for ever."""
    from signal import SIG_BLOCK, SIG_UNBLOCK, pthread_sigmask

    state = local()

    def block() -> None:
        state.was_blocked = SIGTERM in pthread_sigmask(SIG_BLOCK, [SIGTERM])

    def unblock() -> None:
        if not state.was_blocked:
            pthread_sigmask(SIG_UNBLOCK, [SIGTERM])

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)


def _wake_terminated_children() -> None:
    """Make `Process.join` wake a terminated child until it ends.

    Python runs a handler only when the call that it is blocked in is interrupted, and a signal that comes just before
    the call blocks interrupts nothing. SIGURG interrupts it, and is ignored by any process that has no handler for it.
    """
    from multiprocessing.popen_fork import Popen  # the base class of every start method outside Windows
    from signal import SIGURG

    terminate, wait = Popen.terminate, Popen.wait
    terminated: WeakSet[Popen] = WeakSet()

    def remembering_terminate(child: Popen) -> None:
        terminated.add(child)
        terminate(child)

    def waking_wait(child: Popen, timeout: float | None = None) -> int | None:
        if child not in terminated:
            return wait(child, timeout)
        deadline = monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            wait(child, max(0, min(WAKE_INTERVAL_SECONDS, deadline - monotonic())))
            exit_code = child.poll()
            if exit_code is not None or monotonic() >= deadline:
                return exit_code
            try:
                kill(child.pid, SIGURG)
            except ProcessLookupError:
                return child.poll()

    signal(SIGURG, lambda number, frame: None)
    Popen.terminate, Popen.wait = remembering_terminate, waking_wait  # type: ignore[method-assign, assignment]


def _save_before_os_exit(measurement: Any) -> None:
    """Forked children end with `os._exit`, which skips the `atexit` function in which coverage.py saves."""
    exit_at_once = os._exit

    def save_and_exit(status: int) -> None:
        try:
            measurement.save()
        finally:
            exit_at_once(status)

    os._exit = save_and_exit  # type: ignore[assignment]


def _start_coverage() -> None:
    coverage = import_module("coverage")
    coverage.process_startup()  # since 7.13 coverage.py has done this itself, and a second call does nothing
    if coverage.version_info < (7, 10) and coverage.Coverage.current():
        _save_before_os_exit(coverage.Coverage.current())
    coverage.Coverage.stop = _deferring_sigterm(coverage.Coverage.stop)
    coverage.Coverage.save = _deferring_sigterm(coverage.Coverage.save)
    if hasattr(os, "fork"):
        _block_sigterm_during_fork()
        _wake_terminated_children()


if os.environ.get("COVERAGE_PROCESS_START"):
    with suppress(ImportError):  # a test may start some other Python
        _start_coverage()

# Step aside for the `sitecustomize` that this one hides.
_path, _this = sys.path[:], sys.modules.pop(__name__)
sys.path[:] = [folder for folder in _path if Path(folder) != Path(__file__).parent]
try:
    import_module(__name__)
except ImportError:
    sys.modules[__name__] = _this
finally:
    sys.path[:0] = [folder for folder in _path if Path(folder) == Path(__file__).parent]
