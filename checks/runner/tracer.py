"""Has coverage.py record a test run, child processes included, and turns its traces into statements."""

import hashlib
import re
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from checks.core.coverage import Trace
from checks.python.inspector import Inspector
from checks.python.interpreter import CONTEXT_VARIABLE

DATA_FILE = "coverage-data"


@dataclass(frozen=True)
class Tracer:
    """The coverage.py of one interpreter, with the project's settings."""

    inspector: Inspector
    version: tuple[int, ...]
    concurrency: Sequence[str]
    settings: str
    measured_files: Sequence[str]  # the files that the project's own include and omit settings leave
    watched_in_subprocesses: Sequence[
        Path
    ] = ()  # files to record in place of those, and only in the tests' child processes

    def environment(self, folder: Path) -> dict[str, str]:
        """Variables that make any Python process record into `folder`."""
        project = self.inspector.interpreter.project
        places = self.watched_in_subprocesses or {project.top / path.partition("/")[0] for path in self.measured_files}
        include = [_glob(place) + ("" if place.is_file() else "/*") for place in places] or [_glob(folder / "nothing")]
        omit = [_glob(project.top / tests) + "/*" for tests in project.test_folders]
        # The "multiprocessing" setting would start a second tracer in each fork, whose SIGTERM handler then fails.
        concurrency = {*self.concurrency} - {"multiprocessing"} or {"thread"}
        lines = [
            "[run]",
            f"data_file = {str(folder / DATA_FILE).replace('$', '$$')}",
            "branch = true",
            "parallel = true",
            "sigterm = true",  # tests stop their servers that way
            f"concurrency = {','.join(sorted(concurrency))}",
            f"include = {','.join(include)}",
            f"omit = {','.join(omit)}",
            "disable_warnings = no-data-collected,already-imported,no-sysmon,no-ctracer",
            f"context = ${{{CONTEXT_VARIABLE}-}}",
            "core = ctrace" if self.version >= (7, 9) else "",  # sys.monitoring sees a line for the first test alone
            "patch = _exit" if self.version >= (7, 10) else "",  # our sitecustomize does this for older versions
        ]
        (folder / "coveragerc").write_text("\n".join(lines) + "\n", encoding="utf-8")
        return {"COVERAGE_PROCESS_START": str(folder / "coveragerc")}

    def analyse(self, traces: Mapping[str, Trace], memo: MutableMapping[str, Any]) -> dict[str, Any]:
        """An entry as in `coverage json` for each file that parses.

        Parsing is the slow part, so `memo` keeps each result under all that decides it, the latest use last.
        """
        project = self.inspector.interpreter.project
        steps = {path: sorted(trace.steps) for path, trace in traces.items()}
        keys = {
            path: hashlib.sha256(
                repr((self.settings, project.source(path), trace.branches, steps[path])).encode()
            ).hexdigest()
            for path, trace in traces.items()
        }
        if new := [path for path in traces if keys[path] not in memo]:
            asked = [(str(project.top / path), traces[path].branches, steps[path]) for path in new]
            memo.update(zip(map(keys.__getitem__, new), self.inspector.ask("analyse", traces=asked), strict=True))
        for key in keys.values():
            memo[key] = memo.pop(key)
        return {path: memo[key] for path, key in keys.items() if memo[key] is not None}


@dataclass
class SuiteTraces:
    """What coverage.py saw the suites do: for each flag, a trace of each file by its absolute path."""

    tracer: Tracer
    flags: dict[str, dict[str, Trace]] = field(default_factory=dict)


def probe_interpreter(inspector: Inspector, sources: Sequence[str] | None) -> tuple[bool, Tracer | None]:
    """Whether pytest is installed, and the tracer if coverage.py is. With None for `sources`, none is looked for."""
    project = inspector.interpreter.project
    answer = inspector.ask(
        "probe",
        files=[str(project.top / path) for path in sources or ()],
        roots=[] if sources is None else [str(project.top / root) for root in project.source_roots],
    )
    if not (found := answer["coverage"]):
        return answer["pytest"], None
    measured = [path for path, wanted in zip(sources or (), found["measured"], strict=True) if wanted]
    version = tuple(found["version"])
    return answer["pytest"], Tracer(inspector, version, found["concurrency"], found["settings"], measured)


def _glob(path: Path) -> str:
    """coverage.py's patterns and lists have no escapes, so a special character stands as "any one"."""
    return re.sub(r"[][*,$\n]", "?", path.as_posix())
