"""Controls a *fork server*: a pytest that has collected some tests, and forks a child to run each experiment.

Starting pytest and importing the project often take far longer than the few tests that an experiment runs.
standalone/paddock_checks_plugin/fork_server.py is the other side.
"""

import select
import socket
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from checks.runner.build_result import EndedProcess, build_result
from checks.runner.events import RunState
from checks.runner.fork_safety import is_safe_to_fork
from checks.runner.invocation import PytestInvocation
from checks.runner.process import GRACE_SECONDS, signal_group
from checks.runner.progress import ShowProgress
from checks.runner.pytest_result import PytestResult
from checks.runner.run_pytest import follow_run
from checks.runner.start_pytest import start_pytest
from checks.standalone.paddock_checks_plugin.protocol import EVENTS_FILE, SERVER_READY, ForkRequest

_MAX_REPLY_BYTES = 16


class ForkServerFailed(Exception):
    """The server could not collect the tests, is not safe to fork, or has died."""


class ForkServerClient:
    def __init__(self, invocation: PytestInvocation, run_folder: Path) -> None:
        """The server will collect the tests that the invocation's filter names. `run_folder` must be empty."""
        self._invocation = invocation
        self._run_folder = run_folder
        self._cleanup = ExitStack()
        self._start_up_seconds = 0.0

    def start(self, show_progress: ShowProgress) -> None:
        """Start pytest, and wait until it has collected. The caller must call `close`, even if this fails."""
        (self._run_folder / EVENTS_FILE).touch()
        state = self._new_state()
        self._socket, server_socket = socket.socketpair()
        with server_socket:
            descriptor = server_socket.fileno()
            self._cleanup.enter_context(self._socket)
            pytest = start_pytest(self._invocation, self._run_folder, tracer=None, fork_socket=descriptor)
            self._process = self._cleanup.enter_context(pytest)
        self._cleanup.callback(self._hang_up)

        ended = self._follow(self._wait_until_ready, state, self._invocation.suite.timeout, show_progress)
        self._start_up_seconds = ended.seconds
        if ended.exit_code is None or state.failures or state.shadowed_imports:
            raise ForkServerFailed
        if not is_safe_to_fork(self._process, self._run_folder, descriptor):
            raise ForkServerFailed

    def run(self, request: ForkRequest, timeout: float, show_progress: ShowProgress) -> PytestResult | None:
        """Run one experiment, or return None if its edits need a new process.

        The result's `seconds` include the server's start-up, so that they are comparable with those of a new process.
        """
        state = self._new_state()
        try:
            self._socket.sendall(request.encode())
        except OSError:
            raise ForkServerFailed from None
        try:
            ended = self._follow(self._wait_for_child, state, timeout, show_progress)
            if ended.exit_code is None:
                self._stop_child()
        except (KeyboardInterrupt, SystemExit):
            with suppress(ForkServerFailed):
                self._stop_child()
            raise
        finally:
            self._process.kill_helpers()
        if state.needs_new_process:
            return None
        ended = replace(ended, seconds=ended.seconds + self._start_up_seconds)
        return replace(build_result(state, ended, enforce_cov_fail_under=False), was_forked=True)

    def close(self) -> None:
        self._cleanup.close()

    def _hang_up(self) -> None:
        """Let the server end its session, so that the project's hooks can undo what they have set up."""
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS)

    def _new_state(self) -> RunState:
        try:
            return RunState(self._run_folder / EVENTS_FILE, self._invocation.interpreter.project)
        except FileNotFoundError:  # an experiment has deleted the run folder
            raise ForkServerFailed from None

    def _follow(
        self, wait: Callable[[float], int | None], state: RunState, timeout: float, show_progress: ShowProgress
    ) -> EndedProcess:
        try:
            return follow_run(wait, state, self._run_folder, timeout, show_progress)
        except FileNotFoundError:
            raise ForkServerFailed from None

    def _wait_until_ready(self, seconds: float) -> int | None:
        return 0 if self._read_reply(seconds) == SERVER_READY else None

    def _wait_for_child(self, seconds: float) -> int | None:
        reply = self._read_reply(seconds)
        try:
            return None if reply is None else int(reply)
        except ValueError:
            raise ForkServerFailed from None

    def _read_reply(self, seconds: float) -> bytes | None:
        """Return None if there is no reply yet. The server sends each reply in one piece, and then waits."""
        readable, _, _ = select.select([self._socket], [], [], seconds)
        if not readable and self._process.poll() is None:
            return None
        with suppress(OSError):
            if readable and (reply := self._socket.recv(_MAX_REPLY_BYTES)):
                return reply
        raise ForkServerFailed

    def _stop_child(self) -> None:
        """Interrupt a child that hangs, so that it can tear down its fixtures, and kill it if that does not end it."""
        for signal_name in ("SIGINT", "SIGKILL"):
            with suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children():
                    signal_group(child.pid, signal_name)
            if self._wait_for_child(GRACE_SECONDS) is not None:
                return
        raise ForkServerFailed
