"""Turns pytest into a *fork server*: it collects once, and then runs each experiment in a forked child.

`checks` sends a `ForkRequest` over a socket, as one line of JSON, and the server answers with the child's exit code.
The child reports through the events file like any other run. runner/fork_server.py is the other side.
"""

from __future__ import annotations

import gc
import linecache
import os
import random
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from json import loads
from os.path import realpath
from pathlib import Path
from typing import Any, NoReturn

import pytest

from .code_swap import CannotSwap, find_code_users, swap_code
from .event_writer import EventWriter
from .import_watcher import ImportWatcher
from .protocol import SERVER_READY, Event, ForkRequest, PluginConfig
from .repository_paths import RepositoryPaths
from .selector import wanted_items

_IMPORT_SYSTEM = ("importlib._bootstrap_external", "_frozen_importlib_external")


class ForkServer:
    def __init__(
        self, socket: int, config: PluginConfig, paths: RepositoryPaths, events: EventWriter, watcher: ImportWatcher
    ) -> None:
        self._socket = socket
        self._config = config
        self._paths = paths
        self._events = events
        self._watcher = watcher
        self._real_files = {path: realpath(Path(config.repository_top, path)) for path in config.watched_modules}
        self._code_users: dict[str, list[Any]] = {}
        # The Python files that something has read as text, as `inspect.getsource` does. It would miss an edit.
        self._files_read_as_text: set[str] = set()
        self._is_collecting = True
        os.set_inheritable(socket, False)
        sys.addaudithook(self._on_audit_event)

    def _on_audit_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event != "open" or not self._is_collecting or isinstance(args[0], int):
            return
        with suppress(Exception):  # an exception that left an audit hook would be raised in the project's code
            if sys._getframe(1).f_globals.get("__name__") not in _IMPORT_SYSTEM:
                self._files_read_as_text.add(realpath(os.fsdecode(args[0])))

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtestloop(self, session: Any) -> Iterator[None]:
        """At the `yield`, pytest runs `session.items`. A child gets there with its tests, and the server with none."""
        self._is_collecting = False
        self._code_users = find_code_users(self._real_files.values())
        gc.freeze()  # a child's garbage collector would otherwise visit, and so copy, all of the server's memory
        request = self._serve()
        if request is None:
            session.items = []
            yield
            return
        self._prepare_child(session, request)
        outcome: Any = yield
        error = outcome.excinfo[1] if outcome.excinfo else None
        # If no test has noticed the edits, the end of the session still may, as with a hook that looks for leaks.
        if error or session.testsfailed or not request.edited_files:
            self._finish_child_early(session, error)

    def _serve(self) -> ForkRequest | None:
        """Fork for each request. A child returns its request, and the server returns None once `checks` hangs up."""
        # Libraries such as OpenBLAS stop their threads at the first fork. `checks` then counts those that are left.
        trial_child = fork()
        if trial_child == 0:
            os._exit(0)
        os.waitpid(trial_child, 0)

        with os.fdopen(self._socket, "rb") as requests:
            os.write(self._socket, SERVER_READY)
            for line in requests:
                child = fork()
                if child == 0:
                    os.setpgid(0, 0)
                    return ForkRequest(**loads(line))
                _, status = os.waitpid(child, 0)
                with suppress(ProcessLookupError):
                    os.killpg(child, signal.SIGKILL)
                exit_code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                os.write(self._socket, b"%d\n" % exit_code)
        return None

    def _prepare_child(self, session: Any, request: ForkRequest) -> None:
        self._events.adopt_this_process()
        try:
            for path, editable_functions in request.edited_files.items():
                self._apply_edit(path, editable_functions)
        except CannotSwap:
            self._events.emit(Event.NEEDS_NEW_PROCESS)
            os._exit(0)
        linecache.clearcache()
        os.environ.update(request.child_environment)
        session.config.option.maxfail = 1 if request.fail_fast else 0
        session.items = wanted_items(session.items, request.only_tests, request.fail_fast, self._paths)
        session.testscollected = len(session.items)
        self._events.emit(Event.SESSION_START, rootdir=str(session.config.rootpath))
        self._events.emit(Event.COLLECTED, count=len(session.items))

    def _apply_edit(self, path: str, editable_functions: list[int]) -> None:
        """The copy now holds the edited file, and the working tree holds the version that the server imported."""
        file = self._real_files[path]
        if file in self._files_read_as_text:
            raise CannotSwap(f"The text of {path} was read during collection.")
        old_source = Path(self._config.original_top or "", path).read_bytes()
        swap_code(self._code_users[file], old_source, Path(file).read_bytes(), editable_functions)

    def _finish_child_early(self, session: Any, error: BaseException | None) -> NoReturn:
        """End the child without the hooks and `atexit` functions that would undo what the server has set up."""
        exit_code = pytest.ExitCode.INTERNAL_ERROR
        try:
            runner = session.config.pluginmanager.get_plugin("runner")
            runner.pytest_sessionfinish(session)  # this tears down the fixtures that an early end has left
            self._watcher.pytest_sessionfinish()
            self._events.emit(Event.SESSION_FINISH)
            if error is None or isinstance(error, session.Failed):
                exit_code = pytest.ExitCode.TESTS_FAILED if session.testsfailed else pytest.ExitCode.OK
            else:
                exit_code = pytest.ExitCode.INTERRUPTED
        finally:
            os._exit(exit_code)


def fork() -> int:
    random_state = random.getstate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns about other threads, in which case `checks` sends no request
        pid = os.fork()
    random.setstate(random_state)  # Python seeds a child afresh, which would undo a `random.seed` in `conftest.py`
    return pid
