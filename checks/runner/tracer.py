"""Sets up the recording of a test run's coverage, and asks the project's own coverage.py to analyse what was recorded.

coverage.py records the whole project, which makes a run about twice as slow. Where only the changed lines matter,
the change tracer in standalone/paddock_checks_tracer/ records just the functions that hold them.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from checks.core.coverage import Trace
from checks.python.inspector import Inspector
from checks.python.project import Project
from checks.standalone.paddock_checks_tracer.recording import (
    CONTEXT_VARIABLE,
    COVERAGE_SETTINGS_FILE,
    FOLDER_VARIABLE,
    LINES_FILE,
)

DATA_FILE = "coverage-data"
"""The base name of the data files. Each process adds a suffix of its own."""

# The change tracer is slower than coverage.py on the lines that it does trace, and adding probes takes time too.
_MAX_LINES_FOR_CHANGE_TRACER = 3000

# The characters that have a meaning in coverage.py's file patterns or settings file, such as those in `a[1],b`.
_SPECIAL_CHARACTER = re.compile(r"[][*,$\n]")


@dataclass(frozen=True)
class Tracer:
    """The coverage.py that is installed in one interpreter, together with the project's settings for it."""

    inspector: Inspector
    version: tuple[int, ...]
    """coverage.py's major and minor version."""
    concurrency: Sequence[str]
    """The project's `concurrency` setting, such as `["gevent"]`."""
    analysis_settings: str
    """The versions and settings that can change the result of `analyse`, as text for use in a cache key."""
    measured_files: Sequence[str]
    """The source files that the project's `source`, `include` and `omit` settings select."""
    omitted_files: Sequence[str]
    """The source files that those settings leave out."""
    traced_lines: Mapping[str, Collection[int]] | None = None
    """The only lines that must be recorded, by repository path. None means the whole project."""
    watched_in_subprocesses: Sequence[Path] = ()
    """If set, these files are recorded instead, and only in the tests' child processes."""
    prefers_coverage_py: bool = False
    """Whether coverage.py records `traced_lines` even where the change tracer could."""

    @property
    def _project(self) -> Project:
        return self.inspector.interpreter.project

    @property
    def uses_change_tracer(self) -> bool:
        if self.traced_lines is None or self.watched_in_subprocesses or self.prefers_coverage_py:
            return False
        return sum(len(lines) for lines in self.traced_lines.values()) <= _MAX_LINES_FOR_CHANGE_TRACER

    def change_tracer_environment(self, folder: Path) -> dict[str, str]:
        """Write the lines to trace, and return the variables that make a process run the change tracer."""
        lines_by_file = {}
        for path, lines in (self.traced_lines or {}).items():
            lines_by_file[str((self._project.top / path).resolve())] = list(lines)
        (folder / LINES_FILE).write_text(json.dumps(lines_by_file))
        return {FOLDER_VARIABLE: str(folder)}

    def coverage_environment(self, folder: Path) -> dict[str, str]:
        """Write a settings file, and return the variables that make coverage.py record any process into `folder`."""
        data_file = str(folder / DATA_FILE).replace("$", "$$")  # coverage.py expands `$NAME` in its settings
        test_patterns = [_path_pattern(self._project.top / tests) + "/*" for tests in self._project.test_folders]
        # The "multiprocessing" setting would start a second tracer in each fork, whose SIGTERM handler then fails.
        concurrency = set(self.concurrency) - {"multiprocessing"}
        settings = [
            "[run]",
            f"data_file = {data_file}",
            "branch = true",
            "parallel = true",
            "sigterm = true",  # save the data on SIGTERM, which is how tests stop their servers
            f"concurrency = {','.join(sorted(concurrency)) or 'thread'}",
            f"include = {','.join(self._include_patterns(folder))}",
            f"omit = {','.join(test_patterns)}",
            "disable_warnings = no-data-collected,already-imported,no-sysmon,no-ctracer",
            "context = ${" + CONTEXT_VARIABLE + "-}",  # a child process records under the test that started it
        ]
        if self.version >= (7, 9):
            # The `sys.monitoring` core would record each line only for the first test that runs it.
            settings.append("core = ctrace")
        if self.version >= (7, 10):
            # Save the data on `os._exit`. For older versions, standalone/sitecustomize.py does this.
            settings.append("patch = _exit")

        settings_file = folder / COVERAGE_SETTINGS_FILE
        settings_file.write_text("\n".join(settings) + "\n", encoding="utf-8")
        return {"COVERAGE_PROCESS_START": str(settings_file)}

    def analyse(self, traces: Mapping[str, Trace]) -> dict[str, str | None]:
        """Return coverage.py's XML report for each file, by repository path, or None if the file does not parse."""
        requests = []
        for path, trace in traces.items():
            file = str(self._project.top / path)
            requests.append({"file": file, "arcs": list(trace.arcs), "has_branches": trace.has_branches})
        xml_reports = self.inspector.ask("analyse", traces=requests)
        return dict(zip(traces, xml_reports, strict=True))

    def _include_patterns(self, folder: Path) -> list[str]:
        if self.watched_in_subprocesses:
            paths = set(self.watched_in_subprocesses)
        elif self.traced_lines is not None:
            paths = {self._project.top / path for path in self.traced_lines}
        else:
            # One pattern for each top-level file or folder keeps the list short in a large project.
            paths = {self._project.top / path.partition("/")[0] for path in self.measured_files}
        if not paths:
            # An empty list would make coverage.py record every file.
            return [_path_pattern(folder / "nothing")]
        return [_path_pattern(path) if path.is_file() else _path_pattern(path) + "/*" for path in paths]


@dataclass
class SuiteTraces:
    """What the tracers recorded while the test suites ran."""

    tracer: Tracer
    flags: dict[str, dict[str, Trace]] = field(default_factory=dict)
    """The traces, by the suite's coverage flag (a label such as `GPU`) and then by the file's absolute path."""


def inspect_interpreter(inspector: Inspector, sources: Sequence[str] | None) -> tuple[bool, Tracer | None]:
    """Return whether the interpreter has pytest, and a tracer for `sources` if it has coverage.py 7 or later.

    If `sources` is None, coverage is not wanted, so the project's coverage settings are not even read.
    """
    project = inspector.interpreter.project
    files = None if sources is None else [str(project.top / path) for path in sources]
    source_roots = [str(project.top / root) for root in project.source_roots]
    answer = inspector.ask("describe", files=files, source_roots=source_roots)
    coverage = answer["coverage"]
    if sources is None or coverage is None:
        return answer["has_pytest"], None
    is_measured = dict(zip(sources, coverage["is_measured"], strict=True))
    tracer = Tracer(
        inspector,
        version=tuple(coverage["version"]),
        concurrency=coverage["concurrency"],
        analysis_settings=coverage["analysis_settings"],
        measured_files=[path for path in sources if is_measured[path]],
        omitted_files=[path for path in sources if not is_measured[path]],
    )
    return answer["has_pytest"], tracer


def _path_pattern(path: Path) -> str:
    """Return a file pattern that matches `path`. coverage.py has no escapes, so a special character becomes `?`."""
    return _SPECIAL_CHARACTER.sub("?", path.as_posix())
