"""Follows the events that the pytest plugin writes during a run. The plugin's `protocol.py` describes them."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from checks.core.test_id import TestId
from checks.python.project import Project
from checks.runner.pytest_result import NonFailingOutcome, ShadowedImport, TestFailure
from checks.standalone.paddock_checks_plugin.protocol import Event


class RunState:
    """What the plugin has reported about a run so far. `read_new_events` brings it up to date."""

    def __init__(self, events_file: Path, project: Project) -> None:
        """The events that the file holds already belong to an earlier run, as with a fork server."""
        self._events_file = events_file
        self._bytes_read = events_file.stat().st_size
        self._project = project
        self._rootdir = project.folder
        self._test_file_paths: dict[str, str] = {}  # by the path from the rootdir; this saves time for each event

        self.collected_count: int | None = None  # None until collection has ended
        self.deselected_count = 0
        self.finished_count = 0
        self.running: dict[TestId, None] = {}  # an ordered set; under pytest-xdist several tests run at once
        self.outcomes: dict[TestId, NonFailingOutcome] = {}  # a test whose teardown fails is in `failures` too
        self.failures: dict[TestId, TestFailure] = {}
        self.seconds_by_file: dict[str, float] = {}
        self.first_skip_reason = ""
        self.session_finished = False
        self.ignored_cov_threshold = False
        self.needs_untraced_run = False
        self.needs_new_process = False
        self.extension_modules: dict[str, Path] = {}
        self.shadowed_imports: dict[str, ShadowedImport] = {}  # by the file that should have been imported

    @property
    def all_tests_finished(self) -> bool:
        return self.finished_count >= (self.collected_count or 0)

    def read_new_events(self) -> None:
        with self._events_file.open("rb") as file:
            file.seek(self._bytes_read)
            # The plugin may be in the middle of the last line, which is left for the next call.
            complete_lines, newline, _ = file.read().rpartition(b"\n")
        self._bytes_read += len(complete_lines) + len(newline)
        for line in complete_lines.splitlines():
            for event in json.loads(line):
                self._apply_event(event)

    def _apply_event(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case Event.SESSION_START:
                self._rootdir = Path(event["rootdir"])
                self._test_file_paths.clear()
            case Event.COLLECTED:
                self.collected_count = event["count"]
            case Event.DESELECTED:
                self.deselected_count = event["count"]
            case Event.TEST_START:
                self.running[self._test_id(event["nodeid"])] = None
            case Event.TEST_FINISH:
                test = self._test_id(event["nodeid"])
                self.running.pop(test, None)
                self.seconds_by_file[test.path] = self.seconds_by_file.get(test.path, 0) + event["seconds"]
                self.finished_count += 1
            case Event.REPORT:
                self._apply_report(event)
            case Event.SESSION_FINISH:
                self.session_finished = True
            case Event.COV_THRESHOLD_IGNORED:
                self.ignored_cov_threshold = True
            case Event.NEEDS_UNTRACED_RUN:
                self.needs_untraced_run = True
            case Event.NEEDS_NEW_PROCESS:
                self.needs_new_process = True
            case Event.EXTENSION_MODULES:
                for module, file in event["files"].items():
                    self.extension_modules[module] = Path(file)
            case Event.SHADOWED_IMPORT:
                path = self.repository_path(event["expected_file"])
                self.shadowed_imports[path] = ShadowedImport(path, event["module"], event["imported_file"])

    def _apply_report(self, report: dict[str, Any]) -> None:
        """Record a pass, a skip or a failure. Plugins add other outcomes, such as `rerun`, which are not final."""
        test = self._test_id(report["nodeid"])
        if report["outcome"] == "failed":
            self.running.pop(test, None)  # if a pytest-xdist worker died in this test, no other event will end it
            if test not in self.failures:
                self.failures[test] = self._failure(test, report)
        elif report["outcome"] in ("passed", "skipped"):
            self.outcomes[test] = report["outcome"]
            if not self.first_skip_reason:
                self.first_skip_reason = report.get("message", "").removeprefix("Skipped: ")

    def _failure(self, test: TestId, report: dict[str, Any]) -> TestFailure:
        path, line = self.first_frame_in_repository(reversed(report["frames"])) or (test.path, None)
        return TestFailure(
            test=test,
            is_collection_error=report["when"] == "collect",
            message=report["message"],
            path=path,
            line=line,
            detail=report["traceback"],
            in_call=report["when"] == "call",
        )

    def _test_id(self, nodeid: str) -> TestId:
        """Convert a node ID, which is relative to pytest's rootdir, to one relative to the top of the repository."""
        from_rootdir = TestId(nodeid)
        path = from_rootdir.path
        if path not in self._test_file_paths:
            self._test_file_paths[path] = self.repository_path(self._rootdir / path)
        return from_rootdir.with_path(self._test_file_paths[path])

    def repository_path(self, file: str | Path) -> str:
        """Return the path of a file from the top of the repository, or its absolute path if it lies outside."""
        absolute = os.path.normpath(self._project.folder / file)
        return absolute.removeprefix(f"{self._project.top}{os.sep}").replace(os.sep, "/")

    def first_frame_in_repository(self, frames: Iterable[tuple[str, int]]) -> tuple[str, int] | None:
        """Return the path and line of the first frame that lies in one of the repository's files."""
        for file, line in frames:
            path = self.repository_path(file)
            if path in self._project.files:
                return path, line
        return None
