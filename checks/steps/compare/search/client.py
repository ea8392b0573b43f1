"""Controls a *program server*: a pytest in the sandbox that has collected the hosts, and runs programs in their place.

standalone/paddock_checks_plugin/compare/server.py is the other side.
"""

import json
import socket
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from checks.runner.invocation import PytestInvocation
from checks.runner.start_pytest import LOG_FILE, start_pytest
from checks.standalone.paddock_checks_plugin.compare.protocol import CHILD_ENDED, Task

_MAX_REPLY_BYTES = 16 * 1024**2


class ServerFailed(Exception):
    """The server has died, or has sent something that is not a reply."""


class TimeIsUp(Exception):
    pass


class ProgramClient:
    def __init__(self, invocation: PytestInvocation, servers_folder: Path, imports: dict[str, str]) -> None:
        """Start the server without waiting for it. Its replies add to `imports`, which all clients share."""
        self._imports = imports
        self._tasks: Sequence[Task] = ()
        self._clock_shift = 0.0
        servers_folder.mkdir(exist_ok=True)
        run_folder = Path(tempfile.mkdtemp(dir=servers_folder))
        self.log = run_folder / LOG_FILE
        with ExitStack() as stack:
            self._socket, server_socket = socket.socketpair()
            with server_socket:
                invocation = replace(invocation, serves_programs=True)
                self._process = stack.enter_context(start_pytest(invocation, run_folder, None, server_socket.fileno()))
            stack.callback(self._process.kill)  # everything that it has made lies in the scratch copy
            self._replies = stack.enter_context(stack.enter_context(self._socket).makefile("rb"))
            self._cleanup = stack.pop_all()

    def send(self, tasks: Sequence[Task], deadline: float, clock_shift: float = 0) -> None:
        """Start on the tasks. `receive` must follow."""
        self._tasks, self._clock_shift = tasks, clock_shift
        self._send(tasks, deadline)

    def receive(self, deadline: float) -> list[Any]:
        """Return the result of each task that was sent, or None for one that hung or killed its process."""
        results: list[Any] = []
        while len(results) < len(self._tasks):
            line = self._read_line(deadline)
            if line == CHILD_ENDED:
                results.append(None)
                self._send(self._tasks[len(results) :], deadline)
            elif line.startswith(b"{") and line.endswith(b"}\n"):  # any other line was cut short by the child's end
                results.append(self._read_reply(line))
        return results

    def close(self) -> None:
        self._cleanup.close()

    def _send(self, tasks: Sequence[Task], deadline: float) -> None:
        if not tasks:
            return
        request = {"tasks": list(map(vars, tasks)), "imports": self._imports, "clock_shift": self._clock_shift}
        self._wait_until(deadline)
        try:
            self._socket.sendall(json.dumps(request).encode() + b"\n")
        except TimeoutError:
            raise TimeIsUp from None
        except OSError:
            raise ServerFailed from None

    def _read_line(self, deadline: float) -> bytes:
        self._wait_until(deadline)
        try:
            line = self._replies.readline(_MAX_REPLY_BYTES)
        except TimeoutError:
            raise TimeIsUp from None
        except OSError:
            raise ServerFailed from None
        if not line.endswith(b"\n"):
            raise ServerFailed
        return line

    def _read_reply(self, line: bytes) -> Any:
        try:
            reply = json.loads(line)
        except ValueError:
            raise ServerFailed from None
        for name, statement in reply["imports"].items():
            self._imports.setdefault(name, statement)
        return reply["result"]

    def _wait_until(self, deadline: float) -> None:
        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            raise TimeIsUp
        self._socket.settimeout(seconds_left)
