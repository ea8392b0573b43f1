"""Follows the events of standalone/paddock_checks_plugin.py, and makes a `PytestResult` of them."""

import json
import os
import re
import signal
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from checks.python.project import Project
from checks.runner.pytest_result import Ending, PytestResult, ShadowedImport, TestFailure

_PYTEST_OK, _PYTEST_FAILED, _PYTEST_INTERRUPTED, _PYTEST_USAGE, _PYTEST_NOTHING = 0, 1, 2, 4, 5
_STACK_FRAME = re.compile(r'^ +File "(.+)", line (\d+) in ', re.MULTILINE)
_SHORT_FRAME = re.compile(r"^(\S.*?):(\d+): in ", re.MULTILINE)
_CONFTEST = re.compile(r"while loading conftest '(.+)'")
_COV_FAIL_UNDER = re.compile(r"^FAIL (Required test coverage of .*)", re.MULTILINE)
_OUTPUT_LINES = 30


class Tally:
    """The state of a run so far."""

    def __init__(self, events: Path, project: Project) -> None:
        self._file = events
        self._read = 0
        self._project = project
        self._root = project.folder
        self._outcomes: dict[str, str] = {}
        self._skip_reason = ""
        self._ended = False
        self._deselected = 0
        self._extensions: dict[str, Path] = {}
        self._needs_untraced_run = False
        self._strangers: dict[str, ShadowedImport] = {}
        self.collected: int | None = None
        self.finished = 0
        self.failures: dict[str, TestFailure] = {}
        self.running: dict[str, None] = {}

    def catch_up(self) -> None:
        with self._file.open("rb") as file:
            file.seek(self._read)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._read += len(whole) + len(newline)
        for line in whole.splitlines():
            self._take(json.loads(line))

    def _take(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "session":
                self._root = Path(event["root"])
            case "collected":
                self.collected = event["count"]
            case "deselected":
                self._deselected = event["count"]
            case "needs-untraced-run":
                self._needs_untraced_run = True
            case "extensions":
                self._extensions |= {module: Path(file) for module, file in event["files"].items()}
            case "start":
                self.running[self._id(event["test"])] = None
            case "finish":
                self.running.pop(self._id(event["test"]), None)
                self.finished += 1
            case "end":
                self._ended = True
            case "stranger":
                self._strangers[event["path"]] = ShadowedImport(self._path(event["path"]), event["name"], event["copy"])
            case "result" if event["outcome"] == "failed":
                test = self._id(event["test"])
                self.running.pop(test, None)  # a worker that died under it never says "finish"
                path, line = self._place(reversed(event["places"])) or (test.partition("::")[0], None)
                collecting, in_call = event["when"] == "collect", event["when"] == "call"
                failure = TestFailure(test, collecting, event["message"], path, line, event["detail"], in_call)
                self.failures.setdefault(test, failure)
            case "result" if event["outcome"] in ("passed", "skipped"):
                self._outcomes[self._id(event["test"])] = event["outcome"]
                self._skip_reason = self._skip_reason or event.get("message", "").removeprefix("Skipped: ")

    def outcome(self, code: int | None, seconds: float, log: str, stacks: str, cov_enforced: bool) -> PytestResult:
        """`code` is None after a time-out, and `stacks` then shows where each thread stood.

        `cov_enforced` says whether pytest-cov's threshold applied to the run.
        """
        failures = tuple(self.failures.values())
        output = "\n".join((stacks or log).strip().splitlines()[-_OUTPUT_LINES:])
        errors = [line.removeprefix("E ").strip() for line in log.splitlines() if line.startswith(("E ", "ERROR:"))]
        errors += re.findall(r"^.{0,99}: error: (.*)", log, re.MULTILINE)
        complaint = errors[-1] if errors else output.rpartition("\n")[2]
        missed_threshold = _COV_FAIL_UNDER.findall(log) if code == _PYTEST_FAILED and cov_enforced else []
        ending: Ending
        if code is None:
            ending = "timeout"
        elif code == _PYTEST_USAGE and (conftest := _CONFTEST.search(log)):
            name = self._path(conftest[1])
            path, line = self._place(reversed(_SHORT_FRAME.findall(log))) or (name, None)
            ending, failures = "finished", (TestFailure(name, True, complaint, path, line, output),)
        elif code == _PYTEST_USAGE and not failures:
            ending = "refused"
        else:
            whole = (
                not self.running and self.finished >= (self.collected or 0) and code in (_PYTEST_OK, _PYTEST_NOTHING)
            )
            # With `-x`, a failure is reason enough to stop early.
            stopped = bool(failures) and code in (_PYTEST_FAILED, _PYTEST_INTERRUPTED, _PYTEST_USAGE)
            ending = "finished" if whole or stopped or missed_threshold else "stopped"
            if not self._ended or code < 0:
                ending = "crash"
        outcomes = {test: outcome for test, outcome in self._outcomes.items() if test not in self.failures}
        counts = Counter(outcomes.values())
        return PytestResult(
            ending,
            _exit(code),
            seconds,
            counts["passed"],
            counts["skipped"],
            self._skip_reason,
            failures,
            tuple(self.running),
            self._place(_STACK_FRAME.findall(stacks or log)),
            output,
            complaint,
            tuple(self._strangers.values()),
            log,
            outcomes,
            complete=ending == "finished" and self.finished >= (self.collected or 0),
            extensions=self._extensions,
            deselected=self._deselected,
            needs_untraced_run=self._needs_untraced_run,
            cov_failure=missed_threshold[-1].strip() if missed_threshold else None,
        )

    def _path(self, path: str | Path) -> str:
        absolute = os.path.normpath(self._project.folder / path)
        return absolute.removeprefix(f"{self._project.top}{os.sep}").replace(os.sep, "/")

    def _id(self, node: str) -> str:
        path, separator, name = node.partition("::")
        return self._path(self._root / path) + separator + name

    def _place(self, frames: Iterable[tuple[str, int | str]]) -> tuple[str, int] | None:
        """The first frame that lies in one of the repository's files."""
        places = ((self._path(path), int(line)) for path, line in frames)
        return next((place for place in places if place[0] in self._project.files), None)


def _exit(code: int | None) -> str:
    if code is not None and -code in set(signal.Signals):
        return signal.Signals(-code).name
    return f"exit {code}"
