"""Starts coverage.py or the change tracer in each Python process of a test run, and makes SIGTERM safe for coverage.py.

Python imports a module named `sitecustomize` as it starts, and `checks` puts a copy of this file first on the import
path. It runs on the project's Python, which may be as old as 3.8.

coverage.py saves its data in a SIGTERM handler. Leaving a `with multiprocessing.Pool()` block sends that signal to the
workers, whatever they are doing. At three moments a handler is not enough, and one function below deals with each:

1. The worker is already saving its data, which would be lost.
2. The worker has only just been forked. It would miss the signal, and the tests would hang.
3. The worker is about to wait for a lock. It would not run the handler, and the tests would hang.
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


def _with_sigterm_deferred(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `method` so that SIGTERM waits until it returns. The handler would exit with the data half written."""

    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Only the main thread can replace a handler, and a handler that C code installed could not be put back.
        if current_thread() is not main_thread() or getsignal(SIGTERM) is None:
            return method(*args, **kwargs)
        deferred_signals = []
        original_handler = signal(SIGTERM, lambda number, frame: deferred_signals.append(number))
        try:
            return method(*args, **kwargs)
        finally:
            signal(SIGTERM, original_handler)
            if deferred_signals:
                kill(getpid(), SIGTERM)

    return wrapper


def _block_sigterm_during_fork() -> None:
    """Keep SIGTERM blocked until a fork is complete.

    Python drops a handled signal that reaches a child just after the fork, and the parent would then wait forever.
    """
    from signal import SIG_BLOCK, SIG_UNBLOCK, pthread_sigmask

    thread_state = local()

    def block() -> None:
        thread_state.was_blocked = SIGTERM in pthread_sigmask(SIG_BLOCK, [SIGTERM])

    def unblock() -> None:
        if not thread_state.was_blocked:
            pthread_sigmask(SIG_UNBLOCK, [SIGTERM])

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)


def _wake_terminated_children() -> None:
    """Make `Process.join` wake a terminated child until it ends.

    Python runs a handler only when the call that it is blocked in is interrupted, and a signal that comes just before
    the call blocks interrupts nothing. SIGURG interrupts it, and is ignored by any process that has no handler for it.
    """
    from multiprocessing.popen_fork import Popen  # the base class of every start method outside Windows
    from signal import SIGURG

    original_terminate = Popen.terminate
    original_wait = Popen.wait
    terminated: WeakSet[Popen] = WeakSet()

    def terminate_and_remember(child: Popen) -> None:
        terminated.add(child)
        original_terminate(child)

    def wait_and_wake(child: Popen, timeout: float | None = None) -> int | None:
        if child not in terminated:
            return original_wait(child, timeout)
        deadline = monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            seconds_left = max(0, deadline - monotonic())
            original_wait(child, min(WAKE_INTERVAL_SECONDS, seconds_left))
            exit_code = child.poll()
            if exit_code is not None or monotonic() >= deadline:
                return exit_code
            try:
                kill(child.pid, SIGURG)
            except ProcessLookupError:
                return child.poll()

    signal(SIGURG, lambda number, frame: None)
    Popen.terminate = terminate_and_remember  # type: ignore[method-assign, assignment]
    Popen.wait = wait_and_wake  # type: ignore[method-assign, assignment]


def _save_before_os_exit(measurement: Any) -> None:
    """Make `os._exit` save the data of `measurement`, a `Coverage` object. coverage.py 7.10 can do this itself.

    Forked children end with `os._exit`, which skips the `atexit` function in which coverage.py normally saves.
    """
    original_exit = os._exit

    def save_and_exit(status: int) -> None:
        try:
            measurement.save()
        finally:
            original_exit(status)

    os._exit = save_and_exit  # type: ignore[assignment]


def _start_coverage() -> Any:
    coverage = import_module("coverage")
    coverage.process_startup()  # since 7.13 coverage.py has done this itself, and a second call does nothing
    if coverage.version_info < (7, 10) and coverage.Coverage.current():
        _save_before_os_exit(coverage.Coverage.current())
    coverage.Coverage.stop = _with_sigterm_deferred(coverage.Coverage.stop)
    coverage.Coverage.save = _with_sigterm_deferred(coverage.Coverage.save)
    if hasattr(os, "fork"):
        _block_sigterm_during_fork()
        _wake_terminated_children()
    return coverage.Coverage.current()


def _import_hidden_sitecustomize() -> None:
    """Import the `sitecustomize` of the project or its environment, which this module hides, if there is one."""
    own_folder = Path(__file__).parent
    own_entries = [entry for entry in sys.path if Path(entry) == own_folder]
    this_module = sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if entry not in own_entries]
    try:
        import_module(__name__)
    except ImportError:
        sys.modules[__name__] = this_module
    finally:
        sys.path[:0] = own_entries


if os.environ.get("COVERAGE_PROCESS_START"):
    with suppress(ImportError):  # a test may start another Python, which has no coverage.py
        _start_coverage()
elif os.environ.get("PADDOCK_CHECKS_TRACER"):
    with suppress(FileNotFoundError):  # a process may outlive the run, and so the tracer's folder
        import_module("paddock_checks_tracer.start").start(_start_coverage)
_import_hidden_sitecustomize()
