"""The pytest plugin that reports a run to `checks`, one JSON event a line.

It runs on the project's Python, 3.8 or later, and imports nothing of ours. It is told its folder by option and
not by environment, so that a pytest which the tests start themselves reports nothing.
"""

from __future__ import annotations

import faulthandler
import json
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

_PLACE = re.compile(r'^(?:E +File "(.+)", line (\d+)|(\S.*?):(\d+): )', re.MULTILINE)
_DETAIL_CHARACTERS = 3000


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--paddock-checks", dest="paddock_checks", help="where to write events for `checks`")


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(early_config: Any) -> Iterator[None]:
    folder = Path(early_config.known_args_namespace.paddock_checks)
    # With `--cov` among the project's options, pytest-cov would take the tracer from us and write into the tree.
    early_config.known_args_namespace.cov_source = []
    if hasattr(signal, "SIGUSR2"):
        faulthandler.register(signal.SIGUSR2, os.open(folder / "stacks", os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    yield


def pytest_configure(config: Any) -> None:
    folder = Path(config.option.paddock_checks)
    orders = json.loads((folder / "orders.json").read_bytes())
    config.pluginmanager.register(Narrower(orders))
    config.pluginmanager.register(Watcher(folder, orders))
    if not hasattr(config, "workerinput"):  # pytest-xdist hands its workers' reports to the main process
        config.pluginmanager.register(Reporter(folder, config))


class Narrower:
    """Leaves files out of a collection that is otherwise the project's own, with its own ignore rules."""

    def __init__(self, orders: dict[str, Any]) -> None:
        self._left_out = set(map(Path, orders["left_out"]))

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return collection_path in self._left_out or None


class Emitter:
    def __init__(self, folder: Path) -> None:
        self._events = os.open(folder / "events", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._pid = os.getpid()

    def _emit(self, event: str, **facts: object) -> None:
        if os.getpid() == self._pid:  # a test may fork and let its child run on
            os.write(self._events, json.dumps({"event": event, **facts}).encode() + b"\n")


class Watcher(Emitter):
    """Tells when the tests imported some other version of a module, such as an installed copy, in place of ours."""

    def __init__(self, folder: Path, orders: dict[str, Any]) -> None:
        super().__init__(folder)
        self._watched: list[tuple[str, str]] = orders["watched"]

    def pytest_sessionfinish(self) -> None:
        modules = (module for module in list(sys.modules.values()) if isinstance(module, type(sys)))
        # An ordinary look at a lazy module would load it.
        spaces = [object.__getattribute__(module, "__dict__") for module in modules]
        files = {space.get("__name__"): space["__file__"] for space in spaces if space.get("__file__")}
        for name, path in self._watched:
            if name in files and path not in files.values():
                with suppress(OSError):
                    if Path(files[name]).read_bytes() != Path(path).read_bytes() and files[name].endswith(".py"):
                        self._emit("stranger", path=path, copy=files[name])


class Reporter(Emitter):
    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder)
        self._root = config.rootpath
        self._start = config.invocation_params.dir

    def pytest_sessionstart(self) -> None:
        self._emit("session", root=str(self._root))

    def pytest_collection_finish(self, session: Any) -> None:
        self._emit("collected", count=len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._emit("collected", count=len(ids))

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._report(report, "collect")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._emit("start", test=nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._report(report, report.when)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._emit("finish", test=nodeid)

    def pytest_sessionfinish(self) -> None:
        self._emit("end")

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
        self._emit("result", test=report.nodeid, when=when, outcome=outcome, **facts)
