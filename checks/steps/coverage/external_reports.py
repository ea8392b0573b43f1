"""Builds measurements from the coverage reports that the user gives to `checks coverage`."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from checks.context import RunContext
from checks.core.coverage import CoverageByPath, FileCoverage, Trace, merge_by_path
from checks.core.errors import CannotCheck
from checks.core.languages import PYTHON, language_of
from checks.core.messages import NameList
from checks.core.observation import Observation
from checks.core.paths import join_paths
from checks.python.inspector import Inspector
from checks.python.interpreter import Interpreter
from checks.runner.tracer import Tracer, inspect_interpreter
from checks.steps.coverage.formats import read_report
from checks.steps.coverage.measurements import NO_FLAG, Measurements
from checks.steps.coverage.path_matching import FileIndex, FileMatcher
from checks.steps.coverage.traces import analyse_traces


@dataclass(frozen=True)
class ReportFile:
    """A coverage report that was named on the command line, or that one of the policy's commands wrote."""

    path: Path
    flag: str = NO_FLAG
    written_as: str | None = None
    """If `path` is a copy, the repository path at which a command wrote the report."""

    @classmethod
    def from_argument(cls, argument: str) -> Self:
        """Parse `REPORT` or `FLAG=REPORT`. Both may contain `=`, so the longest path that exists is the report."""
        parts = argument.split("=")
        for index in range(len(parts)):
            flag = "=".join(parts[:index])
            path = Path("=".join(parts[index:]))
            if path.exists():
                break
        return cls(path, flag)


@dataclass
class _FlagContent:
    """What the reports of one flag say, by repository path."""

    files: list[tuple[str, FileCoverage]] = field(default_factory=list)
    traces: dict[str, Trace] = field(default_factory=dict)

    def add(self, path: str, content: FileCoverage | Trace) -> None:
        if isinstance(content, FileCoverage):
            self.files.append((path, content))
        elif path in self.traces:
            self.traces[path] = self.traces[path].merged(content)
        else:
            self.traces[path] = content


def measure_reports(context: RunContext, reports: Sequence[ReportFile]) -> tuple[Measurements, list[Observation]]:
    """Return the coverage in `reports`, and observations about the file names that could not be matched."""
    index = FileIndex(context.project)
    content_by_flag = {report.flag: _FlagContent() for report in reports}
    observations = []
    for report in reports:
        observations += _add_report(context, index, report, content_by_flag[report.flag])
    return _build_measurements(context, content_by_flag), observations


def _add_report(
    context: RunContext, index: FileIndex, report: ReportFile, flag_content: _FlagContent
) -> list[Observation]:
    """Read one report into `flag_content`, and return observations about the file names that could not be matched."""
    parsed = read_report(report.path)
    matcher = FileMatcher(index, parsed, _report_folder(context, report))
    changed_paths = set(context.change.paths)
    observations = []
    any_name_matched = False
    entries: list[tuple[str, FileCoverage | Trace]] = [*parsed.files, *parsed.traces]
    for name, content in entries:
        candidates = matcher.candidates(name)
        if not candidates:
            continue
        any_name_matched = True
        if len(candidates) == 1:
            flag_content.add(candidates[0], content)
            continue
        changed_candidates = [path for path in candidates if path in changed_paths]
        if changed_candidates:
            facts = {"name": name, "candidates": NameList(candidates)}
            observations.append(Observation("coverage-ambiguous", facts, path=changed_candidates[0]))

    if not any_name_matched:
        example = {"report": report.written_as or report.path, "name": parsed.file_names[-1]}
        observations.append(Observation("coverage-stale", example, case="foreign"))
    return observations


def _report_folder(context: RunContext, report: ReportFile) -> str:
    """Return the repository folder that holds a report, or the current folder for a report from anywhere else."""
    if report.written_as:
        return join_paths(report.written_as, "..")
    top = context.project.top
    folder = report.path.absolute().parent.resolve()
    if not folder.is_relative_to(top):
        folder = context.settings.start
    return join_paths("", folder.relative_to(top).as_posix())


def _build_measurements(context: RunContext, content_by_flag: dict[str, _FlagContent]) -> Measurements:
    paths_with_coverage: set[str] = set()
    paths_with_trace: set[str] = set()
    for content in content_by_flag.values():
        paths_with_coverage.update(path for path, _ in content.files)
        paths_with_trace.update(content.traces)
    reported_paths = paths_with_coverage | paths_with_trace

    # If no name matched, the changed files count as missed. It must not look as if there was nothing to measure.
    languages = _languages_of(reported_paths or context.change.paths)

    # coverage.py has to analyse the traces, and to find the statements of the changed files that no report lists.
    # A traced file of no known language is a Python script without the `.py` suffix.
    traced_python = [path for path in paths_with_trace if language_of(path) in (PYTHON, None)]
    unreported_python = _unreported_python_files(context, reported_paths) if PYTHON in languages else []
    paths_to_analyse = sorted([*traced_python, *unreported_python])
    omitted_paths: frozenset[str] = frozenset()
    unreported_files: CoverageByPath = {}
    if paths_to_analyse:
        with _open_tracer(context, paths_to_analyse) as tracer:
            omitted_paths = frozenset(paths_to_analyse).difference(tracer.measured_files)
            empty_traces = {path: Trace() for path in unreported_python if path not in omitted_paths}
            unreported_files = analyse_traces(context, tracer, empty_traces)
            for content in content_by_flag.values():
                traces = {path: content.traces[path] for path in tracer.measured_files if path in content.traces}
                content.files += analyse_traces(context, tracer, traces).items()

    by_flag = {}
    for flag, content in content_by_flag.items():
        by_flag[flag] = merge_by_path((path, file) for path, file in content.files if not context.project.is_test(path))
    return Measurements(by_flag, languages, omitted_paths - paths_with_coverage, unreported_files, is_external=True)


def _languages_of(paths: Iterable[str]) -> frozenset[str]:
    languages = {language_of(path) for path in paths}
    return frozenset(language for language in languages if language is not None)


def _unreported_python_files(context: RunContext, reported_paths: set[str]) -> list[str]:
    """Return the changed Python source files that no report lists."""
    changed_files = context.project.files.intersection(context.change.paths)
    return [path for path in context.source_files(changed_files - reported_paths) if language_of(path) == PYTHON]


@contextmanager
def _open_tracer(context: RunContext, paths: Sequence[str]) -> Iterator[Tracer]:
    """Yield the project's coverage.py, which knows its Python version and its plugins, or else the one in `checks`."""
    project_python = Interpreter.find(context.project, context.options.python)
    own_python = Interpreter(Path(sys.executable), context.project)
    for interpreter in (project_python, own_python):
        with closing(Inspector(interpreter)) as inspector:
            _, tracer = inspect_interpreter(inspector, paths)
            if tracer:
                yield tracer
                return
    raise CannotCheck(
        "coverage.py is needed to read this report, but it is not installed in the environment of `checks`.",
        "Install Paddock again, with its dependencies.",
    )
