"""Carries out the tasks of each request, in a process that kills itself if a task takes too long."""

from __future__ import annotations

import os
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from json import dumps  # imported by name, since tests may monkeypatch the `json` module
from os import write
from typing import Any

from ..repository_paths import RepositoryPaths
from .call_recorder import CallRecorder
from .clock import shift_clock
from .execution import Execution
from .hosts import Body, Hosts
from .machine_values import MachineValues
from .protocol import Outcome, Request, Task
from .side_effects import SideEffectGuard

_SETUP_SECONDS = 10  # for fixtures, and for the tasks that run no program
_WARM_UP_SECONDS = 0.5  # the first program of a process pays for lazy imports and empty caches
_WAITING_SECONDS = 0.5  # a task may sleep or wait for this long, on top of twice its processor time


class TaskRunner:
    def __init__(self, socket: int, hosts: Hosts, paths: RepositoryPaths) -> None:
        self._socket = socket
        self._hosts = hosts
        self._paths = paths
        self._test_files = {paths.of_node(items[0].nodeid).path for items in hosts.items.values()}
        self._is_project_source = lru_cache(maxsize=None)(self._is_source_file)
        self._guard = SideEffectGuard()
        self._machine_values = MachineValues()
        self._is_clock_shifted = False
        self._has_run_program = False
        self._queue: deque[Task] = deque()
        self._imports: dict[str, str] = {}
        for timer_signal in (signal.SIGPROF, signal.SIGALRM):
            signal.signal(timer_signal, signal.SIG_DFL)  # this ends the process even while it is in native code

    def handle(self, request: Request) -> None:
        if request.clock_shift and not self._is_clock_shifted:
            self._is_clock_shifted = True
            shift_clock(request.clock_shift)
        self._imports = request.imports
        self._queue = deque(request.tasks)
        while self._queue:
            _limit_time(_SETUP_SECONDS)
            self._do_next_task()
        _limit_time(0)

    def _do_next_task(self) -> None:
        task = self._queue[0]
        if task.kind == "restart":
            os._exit(0)
        elif task.kind == "describe":
            self._reply({host: vars(self._hosts.describe(host)) for host in self._hosts.items})
        elif task.host not in self._hosts.items:  # its file cannot be imported in this version of the project
            self._reply(None)
        elif task.kind == "spell":
            self._reply(self._hosts.file_of(task.host).spell(task.names))
        elif task.kind == "record":
            self._record(task)
        else:
            self._run(task)

    def _record(self, task: Task) -> None:
        recorder = CallRecorder(self._hosts.file_of(task.host).writer, task.names, self._is_project_source)

        def record_host(item: Any, run_host: Callable[[], object]) -> None:
            _limit_time(task.seconds)
            with suppress(BaseException), recorder.recording():
                run_host()
            _limit_time(_SETUP_SECONDS)

        items = self._hosts.sample_items(task.host)
        for item in items:
            self._hosts.run(item, record_host, is_last_in_its_class=item is items[-1])
        self._reply(recorder.calls)

    def _run(self, task: Task) -> None:
        """Run the task, and the tasks after it that can use the same setup."""
        tasks_of_host = 1
        while tasks_of_host < len(self._queue) and self._queue[tasks_of_host].host == task.host:
            tasks_of_host += 1
        is_last = tasks_of_host == 1 or not any(_uses_setup(self._queue[index]) for index in range(tasks_of_host))
        self._run_item(self._hosts.items[task.host][0], partial(self._run_programs, task.host, is_last), is_last)

    def _run_item(self, item: Any, body: Body, is_last: bool) -> None:
        """If a fixture fails, an earlier program may have broken it, as by closing `sys.stdout`. A new child helps."""
        tasks_before = len(self._queue)
        self._hosts.run(item, body, is_last)
        if len(self._queue) == tasks_before:
            os._exit(0)

    def _run_programs(self, host: str, runs_all: bool, item: Any, run_host: Callable[[], object]) -> None:
        file = self._hosts.file_of(host)
        while True:
            task = self._queue[0]
            namespace = file.namespace(self._imports)
            _limit_time(task.seconds + (0 if self._has_run_program else _WARM_UP_SECONDS))
            self._has_run_program = True
            execution = Execution(task, file.writer, self._is_project_source)
            with self._guard.watching():
                outcome = execution.run(namespace, item.instance, item.funcargs)
            _limit_time(_SETUP_SECONDS)
            if self._guard.was_triggered:
                outcome = Outcome(has_side_effect=True)
            self._machine_values.remove_from(outcome)
            self._reply({**vars(outcome), "error": outcome.error and vars(outcome.error)})
            if not runs_all or not self._queue or self._queue[0].host != host:
                return

    def _reply(self, result: object) -> None:
        """Answer the first task of the queue, and name the imports that the answer relies on."""
        task = self._queue.popleft()
        imports = {}
        for host in self._hosts.items if task.kind == "describe" else self._hosts.items.keys() & {task.host}:
            imports.update(self._hosts.file_of(host).writer.imports)
        new_imports = {name: statement for name, statement in imports.items() if name not in self._imports}
        unsent = dumps({"result": result, "imports": new_imports}).encode() + b"\n"
        while unsent:
            unsent = unsent[write(self._socket, unsent) :]

    def _is_source_file(self, file: str) -> bool:
        """Return whether a file name from a code object is in the repository, and is not test code or a library."""
        path = self._paths.of_file(file) if file.endswith(".py") else None
        if path is None or path in self._test_files or "site-packages" in path:
            return False
        return not path.endswith("conftest.py")


def _uses_setup(task: Task) -> bool:
    """Return whether the program may change its fixtures or its `self`, so that the next program needs new ones."""
    return bool(task.names) or "self." in task.code


def _limit_time(seconds: float) -> None:
    """Have the process killed after this much processor time, which other load does not affect. Zero means never."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, 2 * seconds + _WAITING_SECONDS if seconds else 0)
