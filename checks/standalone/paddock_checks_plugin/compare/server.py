"""Turns pytest into a *program server*: it collects the host tests once, and then carries out requests from `checks`.

A forked child does the work, because a generated input can hang, crash or exhaust the memory. Whenever that child ends,
the server forks another. steps/compare/client.py is the other side.
"""

from __future__ import annotations

import gc
import os
import resource
from contextlib import suppress
from json import loads
from pathlib import Path
from typing import Any, NoReturn

import pytest

from ..fork_server import fork
from ..repository_paths import RepositoryPaths
from .hosts import Hosts
from .protocol import CHILD_ENDED, Request, Task
from .tasks import TaskRunner

_HUNG_UP = 77  # the exit code of a child that found the socket closed
_MAX_EXTRA_MEMORY_BYTES = 1024**3
_MAX_FILE_BYTES = 64 * 1024**2


class ProgramServer:
    def __init__(self, socket: int, paths: RepositoryPaths) -> None:
        self._socket = socket
        self._paths = paths
        os.set_inheritable(socket, False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool:
        hosts = Hosts()
        for item in session.items:
            if isinstance(item, pytest.Function):
                hosts.items.setdefault(self._paths.of_node(item.nodeid).function, []).append(item)
        session.config.pluginmanager.register(hosts)
        session.config.option.tbstyle = "native"  # nobody reads the tracebacks, and this style is the quickest
        gc.freeze()  # a child's garbage collector would otherwise visit, and so copy, all of the server's memory

        with suppress(BrokenPipeError):
            while True:
                child = fork()
                if child == 0:
                    self._serve(hosts)
                _, status = os.waitpid(child, 0)
                if os.WIFEXITED(status) and os.WEXITSTATUS(status) == _HUNG_UP:
                    break
                os.write(self._socket, b"\n" + CHILD_ENDED)  # the child may have left a line unfinished
        return True

    def _serve(self, hosts: Hosts) -> NoReturn:
        exit_code = 1
        try:
            _limit_resources()
            runner = TaskRunner(self._socket, hosts, self._paths)
            for line in os.fdopen(self._socket, "rb"):
                fields = loads(line)
                runner.handle(Request(**{**fields, "tasks": [Task(**task) for task in fields["tasks"]]}))
            exit_code = _HUNG_UP
        finally:
            os._exit(exit_code)


def _limit_resources() -> None:
    """Make an input such as `"a" * 10**12` raise an error instead of filling the memory or the disk."""
    limits = {resource.RLIMIT_FSIZE: _MAX_FILE_BYTES, resource.RLIMIT_CORE: 0}
    with suppress(FileNotFoundError):  # only Linux has this file, and only Linux enforces the limit
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        limits[resource.RLIMIT_DATA] = data_pages * resource.getpagesize() + _MAX_EXTRA_MEMORY_BYTES
    for kind, limit in limits.items():
        with suppress(ValueError):  # the limit is already lower
            resource.setrlimit(kind, (limit, limit))
