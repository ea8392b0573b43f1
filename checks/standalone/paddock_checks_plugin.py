"""The pytest plugin that reports a run to `checks`, one JSON event a line.

It runs on the project's Python, 3.8 or later, and imports nothing of ours. It is told its folder by option and
not by environment, so that a pytest which the tests start themselves reports nothing.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import faulthandler
import json
import os
import re
import signal
import sys
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from inspect import CO_OPTIMIZED, isfunction
from json import dumps  # these by name, since tests replace them in their modules
from os import getpid, write
from pathlib import Path
from threading import get_ident
from typing import Any

import pytest

_PLACE = re.compile(r'^(?:E +File "(.+)", line (\d+)|(\S.*?):(\d+): )', re.MULTILINE)
_DETAIL_CHARACTERS = 3000
_AUDITED = {
    "open",
    "os.listdir",
    "os.scandir",
    "exec",
    "sys.settrace",
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.fork",
    "os.forkpty",
    "os.posix_spawn",
}
_READS_CODE = re.compile(r"importlib\._boot|_frozen_importlib|tokenize|linecache|_pytest|coverage")


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--paddock-checks", dest="paddock_checks", help="where to write events for `checks`")


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(early_config: Any, args: list[str]) -> Iterator[None]:
    folder = Path(early_config.known_args_namespace.paddock_checks)
    if hasattr(signal, "SIGUSR2"):
        faulthandler.register(signal.SIGUSR2, os.open(folder / "stacks", os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    orders = json.loads((folder / "orders.json").read_bytes())
    sys.argv[1:] = orders["own_args"]  # code under test may parse it, and must not meet the options that we add
    _arrange_pytest_cov(early_config.known_args_namespace, folder, orders)
    if orders["serial"] and vars(early_config.known_args_namespace).get("numprocesses"):
        args.append("--numprocesses=0")
    names = Names(orders["top"], early_config.rootpath)
    early_config.pluginmanager.register(Narrower(folder, orders, names))
    early_config.pluginmanager.register(Watcher(folder, orders))
    if orders["context"] and "coverage" in sys.modules and sys.modules["coverage"].Coverage.current():
        early_config.pluginmanager.register(Recorder(folder, orders["context"], names))
    yield


def _arrange_pytest_cov(options: Any, folder: Path, orders: dict[str, Any]) -> None:
    """Leaves pytest-cov on where its threshold can fail the run. Otherwise it would only take the tracer from us."""
    if not vars(options).get("cov_source"):
        return
    if not (orders["enforce_cov_fail_under"] and _has_cov_fail_under(options)):
        options.cov_source = []
    elif orders["traced"]:
        Emitter(folder).emit("needs-untraced-run")
        raise pytest.UsageError("pytest-cov and `checks` cannot measure the same run")
    else:  # neither its reports nor its data may overwrite files in the working tree
        options.cov_report = {"term": None}
        os.environ["COVERAGE_FILE"] = str(folder / "pytest-cov-data")


def _has_cov_fail_under(options: Any) -> bool:
    import coverage

    if options.no_cov:
        return False
    if options.cov_fail_under is not None:
        return bool(options.cov_fail_under)
    try:
        return bool(coverage.Coverage(data_file=None, config_file=options.cov_config).get_option("report:fail_under"))
    except coverage.CoverageException:
        return True  # pytest-cov then reports the broken configuration, as it does under plain pytest


def pytest_configure(config: Any) -> None:
    if not hasattr(config, "workerinput"):  # pytest-xdist hands its workers' reports to the main process
        config.pluginmanager.register(Reporter(Path(config.option.paddock_checks), config))


class Emitter:
    def __init__(self, folder: Path) -> None:
        self._events = os.open(folder / "events", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._pid = getpid()

    def emit(self, event: str, **facts: object) -> None:
        if getpid() == self._pid:  # a test may fork and let its child run on
            self._write(event, **facts)

    def _write(self, event: str, **facts: object) -> None:
        write(self._events, dumps({"event": event, **facts}).encode() + b"\n")


class Names:
    """Files and tests as `checks` names them: from the top of the repository."""

    def __init__(self, top: str, root: Path) -> None:
        self._top, self._root = top + os.sep, str(root) + os.sep
        self._absolute = os.path.abspath  # kept, since tests replace such functions

    def file(self, path: str) -> str | None:
        path = self._absolute(path)
        return path[len(self._top) :].replace(os.sep, "/") if path.startswith(self._top) else None

    def test(self, node: str) -> tuple[str, str, str]:
        """With its parameters, without them, and just its file."""
        path, separator, name = node.partition("::")
        path = self.file(self._root + path) or path
        return path + separator + name, path + separator + name.partition("[")[0], path


class Narrower(Emitter):
    """Leaves tests out of a collection that is otherwise the project's own. It does nothing to a whole suite."""

    def __init__(self, folder: Path, orders: dict[str, Any], names: Names) -> None:
        super().__init__(folder)
        self._orders, self._names = orders, names
        self._left_out = set(orders["left_out"])
        self._only = sorted(orders["only"] or ())
        self._whole = {path for path in self._only if "::" not in path}

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Skips the other files when single tests are run again. The at-risk selection collects them, to count them."""
        if self._only and self._names.file(str(collection_path)) in self._left_out:
            return True
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: object) -> list[Any] | None:
        """Skips the parametrization of other functions when single tests are run again."""
        if not self._only or not isfunction(obj):
            return None
        test = self._names.test(f"{collector.nodeid}::{name}")[0]
        following = self._only[min(bisect_left(self._only, test), len(self._only) - 1)]
        return None if following.startswith(test) or test.partition("::")[0] in self._whole else []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Iterator[None]:
        yield
        names = {item: self._names.test(item.nodeid) for item in items}
        if self._only:
            position = {test: index for index, test in enumerate(self._orders["only"])}
            items[:] = [item for item in items if any(name in position for name in names[item])]
            if self._orders["hasty"]:
                items.sort(key=lambda item: min(position.get(name, len(position)) for name in names[item]))
        else:
            deselected = self._left_out.union(self._orders["spared"])
            items[:] = [item for item in items if deselected.isdisjoint(names[item])]
            self.emit("deselected", count=len(names) - len(items))


class _Farewell:
    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    def __del__(self) -> None:
        self._action()


class Recorder:
    """Has coverage.py keep the lines of each test apart, and notes what else each does."""

    def __init__(self, folder: Path, variable: str, names: Names) -> None:
        self._folder, self._variable, self._names = folder, variable, names
        self._coverage = sys.modules["coverage"].Coverage.current()
        self._environment, self._clock = os.environ, time.perf_counter
        self._home = (os.getpid(), get_ident())
        self._context, self._switching, self._switches = "", False, 0
        self._collected: set[str] = set()
        self._seconds: dict[str, float] = defaultdict(float)
        self._fixtures: dict[str, set[str]] = defaultdict(set)
        self._opened: dict[str, set[str]] = defaultdict(set)
        self._opaque: set[str] = set()
        self._torn_down_in: dict[Any, str] = {}
        os.environ[variable] = ""
        sys.addaudithook(self._audit)

    def _switch(self, context: str) -> str:
        """Returns the context until now."""
        before = self._context
        if context != before and not self._switching and (getpid(), get_ident()) == self._home:
            self._context, self._switching = context, True
            self._switches += 1
            try:
                if self._variable in self._environment:  # a test may have emptied it
                    self._environment[self._variable] = context
                self._coverage.switch_context(context)
            except Exception:  # a test has stopped coverage.py, or replaced something that it needs
                self._opaque.update((before, context))
            finally:
                self._switching = False
        return before

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _AUDITED or self._switching:
            return
        try:
            if event == "open":
                self._open(args[0], sys._getframe(1))
            elif event in ("os.listdir", "os.scandir"):
                self._list(args[0], sys._getframe(1))
            elif event == "exec":
                self._execute(args[0], sys._getframe(1))
            elif event != "sys.settrace" or get_ident() == self._home[1]:  # coverage.py sets it in each new thread
                self._opaque.add(self._context)
        except Exception:  # an error here would become the test's own
            self._opaque.add(self._context)

    def _open(self, target: Any, caller: Any) -> None:
        path = None if isinstance(target, int) else self._names.file(os.fsdecode(target))
        while path and caller.f_back and caller.f_globals.get("__name__", "").startswith("pathlib"):
            caller = caller.f_back
        if path and not (path.endswith(".py") and _READS_CODE.match(caller.f_globals.get("__name__", ""))):
            self._opened[self._context].add(path)

    def _list(self, target: Any, caller: Any) -> None:
        """Records a listed folder, unless the import system or pytest's own collection listed it."""
        if _READS_CODE.match(caller.f_globals.get("__name__", "")):
            return
        if isinstance(target, int):  # the folder behind a file descriptor is not known
            self._opaque.add(self._context)
            return
        entry = self._names.file(os.fsdecode(target or ".") + os.sep + "*")
        if entry:
            self._opened[self._context].add(entry.rpartition("/")[0] + "/")

    def _execute(self, code: Any, caller: Any) -> None:
        """An import happens once, so what it runs belongs to no one test."""
        path = self._names.file(code.co_filename) if code.co_filename.endswith(".py") else None
        if not path or self._context in ("", path) or "site-packages/" in path:
            return
        before, switches = self._switch(""), self._switches
        if caller.f_code.co_flags & CO_OPTIMIZED:  # the function that runs a module ends with it, and drops its locals
            caller.f_locals["@checks"] = _Farewell(lambda: self._switches == switches and self._switch(before))

    def pytest_collectstart(self, collector: Any) -> None:
        if "::" not in collector.nodeid:
            self._switch(self._names.test(collector.nodeid)[2] if isinstance(collector, pytest.File) else "")

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Iterator[None]:
        self._switch("")
        yield
        self._collected = {self._names.test(item.nodeid)[1] for item in items}

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Iterator[None]:
        context = self._context if fixturedef.scope == "function" else f"fixture {fixturedef.argname}"
        before = self._switch(context)
        yield
        self._switch(before)
        if context != before:  # the last finalizer runs first
            fixturedef.addfinalizer(lambda: self._torn_down_in.update({fixturedef: self._switch(context)}))

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._switch(self._torn_down_in.pop(fixturedef, self._context))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Iterator[None]:
        test = self._names.test(item.nodeid)[1]
        self._switch(test)
        started = self._clock()
        yield
        self._seconds[test] += self._clock() - started
        if sys.gettrace() is None:
            self._opaque.add(test)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: Any) -> None:
        request = vars(item).get("_request")  # it also knows the fixtures that were asked for by name
        self._fixtures[self._names.test(item.nodeid)[1]].update(request.fixturenames if request else ())

    def pytest_sessionfinish(self) -> None:
        self._switch("")
        facts = {"collected": self._collected, "seconds": self._seconds, "fixtures": self._fixtures}
        text = json.dumps({**facts, "opened": self._opened, "opaque": self._opaque}, default=list)
        (self._folder / f"reach.{os.getpid()}").write_text(text)


class Watcher(Emitter):
    """Tells when the tests imported some other version of a module, such as an installed copy, in place of ours."""

    def __init__(self, folder: Path, orders: dict[str, Any]) -> None:
        super().__init__(folder)
        self._watched: list[tuple[str, str | None]] = orders["watched"]
        self._top, self._original = orders["top"], orders["original"]
        self._endings = tuple(path.rpartition("/")[2] for path, _ in self._watched)
        self._real = os.path.realpath
        self._originals = {self._real(Path(self._original, path)): path for path, _ in self._watched if self._original}
        os.environ.update(orders["for_children"])
        if self._originals:
            sys.addaudithook(self._audit)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Sees the working tree's code run even where it leaves no module behind, or runs in a fork."""
        if event == "exec":
            with suppress(Exception):  # an error here would become the test's own
                file = args[0].co_filename
                if file.endswith(self._endings) and (file := self._real(file)) in self._originals:
                    path = self._originals[file]
                    name = dict(self._watched)[path] or Path(path).stem
                    self._write("stranger", path=self._real(Path(self._top, path)), copy=file, name=name)

    def pytest_sessionfinish(self) -> None:
        # An ordinary look at a lazy module would load it. cffi's libraries pass `isinstance`, but are no modules.
        modules = (module for module in list(sys.modules.values()) if issubclass(type(module), type(sys)))
        spaces = [object.__getattribute__(module, "__dict__") for module in modules]
        files = {space.get("__name__"): space["__file__"] for space in spaces if space.get("__file__")}
        extensions = {str(name): str(file) for name, file in files.items() if str(file).endswith((".so", ".pyd"))}
        self.emit("extensions", files=extensions)
        endings = self._endings
        names = {
            os.path.realpath(file): name
            for name, file in files.items()
            if endings and str(file).endswith(".py") and (str(file).endswith(endings) or os.path.islink(file))  # noqa: PTH114
        }
        for path, name in self._watched:
            ours, original = (os.path.realpath(Path(top or self._top, path)) for top in (self._top, self._original))
            if self._original and original in names:
                self.emit("stranger", path=ours, copy=original, name=names[original])
            elif name in names.values() and ours not in names:
                with suppress(OSError):
                    if Path(files[name]).read_bytes() != Path(ours).read_bytes():
                        self.emit("stranger", path=ours, copy=files[name], name=name)


class Reporter(Emitter):
    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder)
        self._root = config.rootpath
        self._start = config.invocation_params.dir

    def pytest_sessionstart(self) -> None:
        self.emit("session", root=str(self._root))

    def pytest_collection_finish(self, session: Any) -> None:
        self.emit("collected", count=len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.emit("collected", count=len(ids))

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._report(report, "collect")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.emit("start", test=nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._report(report, report.when)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.emit("finish", test=nodeid)

    def pytest_sessionfinish(self) -> None:
        self.emit("end")

    def _report(self, report: Any, when: str) -> None:
        facts: dict[str, object] = {}
        if report.failed:
            text = report.longreprtext
            crash = getattr(report.longrepr, "reprcrash", None)  # a failure that is only text has none
            said = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
            found = [(match[0] or match[2], int(match[1] or match[3])) for match in _PLACE.findall(text)]
            places = [(str(self._start / path), line) for path, line in found]
            if crash:
                places.append((str(crash.path), crash.lineno))
            message = crash.message if crash else said[-1] if said else text
            facts = {
                "message": message.strip().partition("\n")[0][:300],
                "places": places,
                "detail": text[-_DETAIL_CHARACTERS:],
            }
        elif report.skipped and isinstance(report.longrepr, (tuple, list)):
            facts = {"message": str(report.longrepr[2])[:300]}
        # An expected failure ran and did what was expected.
        outcome = "passed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
        self.emit("result", test=report.nodeid, when=when, outcome=outcome, **facts)
