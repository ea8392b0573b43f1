"""Passes pytest's progress and test reports on to `checks` as events. `protocol.Event` describes them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import pytest

from .event_writer import EventWriter
from .protocol import Event

_MAX_MESSAGE_CHARACTERS = 300
_MAX_TRACEBACK_CHARACTERS = 3000
_TRACEBACK_FRAME = re.compile(
    # The place of a syntax error: `E     File "/app/cart.py", line 3`
    r'^E +File "(?P<syntax_error_file>.+)", line (?P<syntax_error_line>\d+)'
    # A frame in pytest's own format: `shop/cart.py:3: in total`
    r"|^(?P<file>\S.*?):(?P<line>\d+): ",
    re.MULTILINE,
)


class ResultReporter:
    def __init__(self, config: Any, events: EventWriter) -> None:
        self._events = events
        self._seconds: dict[str, float] = {}  # of the tests that are running
        self._rootdir = config.rootpath
        self._invocation_folder = config.invocation_params.dir
        self._has_workers = False

    def pytest_sessionstart(self) -> None:
        self._events.emit(Event.SESSION_START, rootdir=str(self._rootdir))

    def pytest_collection_finish(self, session: Any) -> None:
        self._events.emit(Event.COLLECTED, count=len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._has_workers = True
        self._events.emit(Event.COLLECTED, count=len(ids))

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._emit_report(report, "collect")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._events.emit(Event.TEST_START, nodeid=nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._seconds[report.nodeid] = self._seconds.get(report.nodeid, 0) + report.duration
        if report.when == "call" or not report.passed:
            self._emit_report(report, report.when)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        # The next test starts at once, unless this is the last test of one of several pytest-xdist workers.
        emit = self._events.emit if self._has_workers else self._events.emit_with_next
        emit(Event.TEST_FINISH, nodeid=nodeid, seconds=round(self._seconds.pop(nodeid, 0), 4))

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Iterator[None]:
        yield
        self._events.emit(Event.TESTS_ENDED)

    def pytest_sessionfinish(self) -> None:
        self._events.emit(Event.SESSION_FINISH)

    def _emit_report(self, report: Any, when: str) -> None:
        details: dict[str, object] = {}
        if report.failed:
            details = self._failure_details(report)
        elif report.skipped and isinstance(report.longrepr, (tuple, list)):
            skip_reason = report.longrepr[2]  # it follows the file and the line
            details = {"message": str(skip_reason)[:_MAX_MESSAGE_CHARACTERS]}
        # pytest reports an expected failure as a skip, although the test ran and did what was expected.
        is_expected_failure = report.skipped and hasattr(report, "wasxfail")
        outcome = "passed" if is_expected_failure else report.outcome
        emit = self._events.emit_with_next if outcome == "passed" else self._events.emit
        emit(Event.REPORT, nodeid=report.nodeid, when=when, outcome=outcome, **details)

    def _failure_details(self, report: Any) -> dict[str, object]:
        traceback = report.longreprtext
        frames = self._parse_frames(traceback)
        # `reprcrash` is the exception's message and place. A failure that pytest holds only as text has none.
        exception = getattr(report.longrepr, "reprcrash", None)
        if exception:
            frames.append((str(exception.path), exception.lineno))
            message = exception.message
        else:
            message = _last_error_line(traceback)
        first_line = message.strip().partition("\n")[0]
        return {
            "message": first_line[:_MAX_MESSAGE_CHARACTERS],
            "frames": frames,
            "traceback": traceback[-_MAX_TRACEBACK_CHARACTERS:],
        }

    def _parse_frames(self, traceback: str) -> list[tuple[str, int]]:
        """Return the absolute path and the line number of each frame, with the innermost frame last."""
        frames = []
        for match in _TRACEBACK_FRAME.finditer(traceback):
            file = match["syntax_error_file"] or match["file"]
            line = match["syntax_error_line"] or match["line"]
            frames.append((str(self._invocation_folder / file), int(line)))
        return frames


def _last_error_line(traceback: str) -> str:
    """Return the last line that pytest marked with `E`, without the mark. If there is none, return the whole text."""
    for line in reversed(traceback.splitlines()):
        if line.startswith("E "):
            return line[len("E ") :].strip()
    return traceback
