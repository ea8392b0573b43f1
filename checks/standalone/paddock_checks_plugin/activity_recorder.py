"""Records what each test does, so that `checks` can later tell which tests depend on a line or a file.

For lines, it switches the context of coverage.py or of the change tracer as pytest moves between tests; `protocol.py`
lists the contexts. For opened files and started programs, it uses an audit hook (`sys.addaudithook`).
"""

from __future__ import annotations

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from inspect import CO_OPTIMIZED
from os import getpid  # imported by name, since tests may monkeypatch `os`
from pathlib import Path
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

import pytest

from .protocol import ACTIVITY_FILE_PREFIX, FIXTURE_CONTEXT_PREFIX, IMPORT_CONTEXT, Activity
from .repository_paths import RepositoryPaths

_LISTING_EVENTS = {"os.listdir", "os.scandir"}
_NEW_PROCESS_EVENTS = {"subprocess.Popen", "os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn"}
# These modules open Python files and list folders in order to import, collect or display code, not to use it as data.
_CODE_LOADER_PREFIXES = ("importlib._boot", "_frozen_importlib", "tokenize", "linecache", "_pytest", "coverage")


class ActivityRecorder:
    def __init__(
        self, run_folder: Path, measurement: Any, context_variable: str, paths: RepositoryPaths, records_opened: bool
    ) -> None:
        """`measurement` is coverage.py's `Coverage` object, or the change tracer's `Recording`."""
        self._run_folder = run_folder
        self._context_variable = context_variable
        self._paths = paths
        self._measurement = measurement
        self._is_change_tracer = hasattr(measurement, "fallback")
        audited_events = {"exec", "sys.settrace", *_NEW_PROCESS_EVENTS}
        if records_opened:
            audited_events.update({"open", *_LISTING_EVENTS})
        # Tests may replace `os.environ` and freeze the clock, so the originals are kept.
        self._environment = os.environ
        self._clock = time.perf_counter
        self._pytest_pid = getpid()
        self._pytest_thread = get_ident()

        self._context = IMPORT_CONTEXT
        self._is_switching = False
        self._switch_count = 0
        self._context_before_teardown: dict[Any, str] = {}  # by the fixture that is being torn down

        # These become the fields of `Activity`.
        self._collected: set[str] = set()
        self._seconds: dict[str, float] = defaultdict(float)
        self._fixtures: dict[str, set[str]] = defaultdict(set)
        self._opened: dict[str, set[str]] = defaultdict(set)
        self._untraceable: set[str] = set()

        os.environ[context_variable] = IMPORT_CONTEXT

        def on_any_audit_event(event: str, args: tuple[Any, ...]) -> None:
            # Python calls this a dozen times for each test, and calls a plain function faster than a method.
            if event in audited_events and not self._is_switching:
                self._on_audit_event(event, args, caller=sys._getframe().f_back)

        sys.addaudithook(on_any_audit_event)

    def _switch_context(self, context: str) -> str:
        """Make `context` the current context, and return the previous one. Only pytest's own thread can switch."""
        previous = self._context
        if context == previous or self._is_switching:
            return previous
        if getpid() != self._pytest_pid or get_ident() != self._pytest_thread:
            return previous
        self._context = context
        self._switch_count += 1
        self._is_switching = True  # coverage.py saves its data now, which must not count as the test's activity
        try:
            if self._context_variable in self._environment:  # a test may have emptied the environment on purpose
                self._environment[self._context_variable] = context
            self._measurement.switch_context(context)
        except Exception:  # a test has stopped coverage.py, or replaced something that it needs
            self._untraceable.update((previous, context))
        finally:
            self._is_switching = False
        return previous

    def _needs_trace_function(self) -> bool:
        return not self._is_change_tracer or self._measurement.fallback is not None

    # pytest's hooks

    def pytest_collectstart(self, collector: Any) -> None:
        if "::" in collector.nodeid:  # a class is collected in the context of its file
            return
        if isinstance(collector, pytest.File):
            self._switch_context(self._paths.of_node(collector.nodeid).path)
        else:
            self._switch_context(IMPORT_CONTEXT)

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Iterator[None]:
        """Note the collected tests. As the innermost wrapper, this sees them before selector.py removes any."""
        self._switch_context(IMPORT_CONTEXT)
        yield
        if self._is_change_tracer:
            self._measurement.tests_have_started = True
        self._collected = {self._paths.of_node(item.nodeid).function for item in items}

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Iterator[None]:
        """Give a fixture that several tests share a context of its own, for its setup and for its teardown."""
        is_shared = fixturedef.scope != "function"
        fixture_context = FIXTURE_CONTEXT_PREFIX + fixturedef.argname if is_shared else self._context
        previous = self._switch_context(fixture_context)
        yield
        self._switch_context(previous)

        def enter_teardown() -> None:
            self._context_before_teardown[fixturedef] = self._switch_context(fixture_context)

        if fixture_context != previous:
            fixturedef.addfinalizer(enter_teardown)  # the finalizer that was added last runs first

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._switch_context(self._context_before_teardown.pop(fixturedef, self._context))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Iterator[None]:
        test_function = self._paths.of_node(item.nodeid).function
        self._switch_context(test_function)
        started = self._clock()
        yield
        self._seconds[test_function] += self._clock() - started
        if self._needs_trace_function() and sys.gettrace() is None:  # something has removed that function
            self._untraceable.add(test_function)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: Any) -> None:
        # Unlike `item.fixturenames`, the request also knows the fixtures that `getfixturevalue` asked for. The items
        # of some plugins have no request.
        request = vars(item).get("_request")
        test_function = self._paths.of_node(item.nodeid).function
        self._fixtures[test_function].update(request.fixturenames if request else ())

    def pytest_sessionfinish(self) -> None:
        self._switch_context(IMPORT_CONTEXT)
        if self._is_change_tracer:
            self._measurement.flush()
        activity = Activity(
            collected=list(self._collected),
            seconds=self._seconds,
            fixtures={test: list(names) for test, names in self._fixtures.items()},
            # A thread that a test left running may still open files, so this iterates over a copy.
            opened={context: list(paths) for context, paths in self._opened.copy().items()},
            untraceable=list(self._untraceable),
        )
        activity.write(self._run_folder / f"{ACTIVITY_FILE_PREFIX}{getpid()}")

    # Python's audit events

    def _on_audit_event(self, event: str, args: tuple[Any, ...], caller: Any) -> None:
        try:
            if event == "open":
                self._record_open(args[0], caller)
            elif event in _LISTING_EVENTS:
                self._record_listing(args[0], caller)
            elif event == "exec":
                self._enter_import_context(args[0], caller)
            elif event in _NEW_PROCESS_EVENTS:
                self._untraceable.add(self._context)
            elif get_ident() == self._pytest_thread and self._needs_trace_function():
                # The test replaces coverage.py's trace function. In a new thread, the caller is coverage.py itself.
                self._untraceable.add(self._context)
        except Exception:  # an exception that left an audit hook would be raised in the test
            self._untraceable.add(self._context)

    def _record_open(self, file: Any, caller: FrameType) -> None:
        """Record an opened file of the repository, unless it is Python source that is being loaded as code."""
        if isinstance(file, int):  # the file was recorded when this descriptor was opened
            return
        path = self._paths.of_file(os.fsdecode(file))
        if not path:
            return
        while caller.f_back and _module_name(caller).startswith("pathlib"):
            caller = caller.f_back
        if not (path.endswith(".py") and _is_code_loader(caller)):
            self._opened[self._context].add(path)

    def _record_listing(self, folder: Any, caller: FrameType) -> None:
        """Record a listed folder of the repository, unless the import system or pytest's collection listed it."""
        if _is_code_loader(caller):
            return
        if isinstance(folder, int):  # the folder behind a file descriptor is not known
            self._untraceable.add(self._context)
            return
        # The repository's top has no path of its own, so this converts the path of an imaginary entry in the folder.
        entry = self._paths.of_file(os.fsdecode(folder or ".") + os.sep + "*")
        if entry:
            self._opened[self._context].add(entry.rpartition("/")[0] + "/")

    def _enter_import_context(self, code: CodeType, caller: FrameType) -> None:
        """Switch to the import context while a module of the repository is executed.

        A module is imported only once, so its code must not be credited to the test that happens to import it first.
        """
        if not code.co_filename.endswith(".py"):
            return
        path = self._paths.of_file(code.co_filename)
        if not path or "site-packages/" in path or self._context in (IMPORT_CONTEXT, path):
            return
        previous = self._switch_context(IMPORT_CONTEXT)
        switch_count = self._switch_count

        def restore_context() -> None:
            if self._switch_count == switch_count:
                self._switch_context(previous)

        # No audit event marks the end of an `exec`. But the function that called it returns right afterwards, and
        # then drops its local variables. Only a function has CO_OPTIMIZED; a module's variables would live on.
        if caller.f_code.co_flags & CO_OPTIMIZED:
            caller.f_locals["@checks"] = _CallWhenDropped(restore_context)  # no real variable has this name


class _CallWhenDropped:
    """Calls a function when the last reference to this object goes away."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __del__(self) -> None:
        self._callback()


def _module_name(frame: FrameType) -> str:
    name: str = frame.f_globals.get("__name__", "")
    return name


def _is_code_loader(frame: FrameType) -> bool:
    return _module_name(frame).startswith(_CODE_LOADER_PREFIXES)
