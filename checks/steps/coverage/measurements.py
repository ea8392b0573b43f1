"""Gathers measurements, by flag and by repository path, from our own run or from reports made elsewhere."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from checks.context import RunContext
from checks.core.coverage import Branch, FileCoverage, Measurement, RawReport, Trace, merge_measurements
from checks.core.errors import CannotCheck
from checks.core.languages import PYTHON, language_of
from checks.core.messages import NameList
from checks.core.observation import Observation
from checks.core.paths import join_paths
from checks.core.report import FileLines, Lines
from checks.python.inspector import Inspector
from checks.python.interpreter import Interpreter
from checks.runner.tracer import SuiteTraces, Tracer, probe_interpreter
from checks.steps.coverage.formats.coverage_json import from_entry
from checks.steps.coverage.path_matching import FileIndex, FileMatcher

Flagged = tuple[str, Path, Callable[[], RawReport]]  # a report's flag, its file, and a way to get it
_MEMO = "statements.json"
_MEMO_SPARE = 2000  # entries kept beyond those of the current run


@dataclass(frozen=True)
class Measured:
    flags: Mapping[str, Measurement]  # "" for reports with no flag
    languages: frozenset[str]  # those that some report covers
    omitted: frozenset[str] = frozenset()  # by the project's own coverage settings
    absent: Measurement = field(default_factory=dict)  # changed Python files that no report has, with nothing run
    elsewhere: bool = False  # made by another tool, and perhaps of another tree

    @cached_property
    def merged(self) -> Measurement:
        """The measurement of all flags together."""
        return merge_measurements(each.items() for each in self.flags.values())

    def lines(self) -> Lines:
        flags = {flag: {path: _lines(file) for path, file in each.items()} for flag, each in self.flags.items()}
        return Lines(flags=flags, omitted=sorted(self.omitted))


def _lines(file: FileCoverage) -> FileLines:
    branches = {line: (branch.total, sorted(branch.missing)) for line, branch in file.branches.items()}
    return FileLines(ran=sorted(file.ran), missed=sorted(file.missed), branches=branches)


def from_lines(parts: Sequence[Lines], wanted: Callable[[str], bool] = lambda _: True) -> dict[str, Measurement]:
    """The `wanted` files of several runs, merged by flag."""

    def file(lines: FileLines) -> FileCoverage:
        branches = {line: Branch(total, frozenset(missing)) for line, (total, missing) in lines.branches.items()}
        return FileCoverage.of(lines.ran, lines.missed, branches)

    return {
        flag: merge_measurements(
            [(path, file(lines)) for path, lines in part.flags.get(flag, {}).items() if wanted(path)] for part in parts
        )
        for flag in sorted({flag for part in parts for flag in part.flags})
    }


def from_run(context: RunContext, traced: SuiteTraces | None, sources: Sequence[str]) -> Measured:
    """Where no suite ran, nothing is measured."""
    if traced is None:
        return Measured({}, frozenset())
    tracer, top = traced.tracer, context.project.top
    flags = {
        flag: _analysed(context, tracer, {path: traces.get(str(top / path), Trace()) for path in tracer.measured_files})
        for flag, traces in traced.flags.items()
    }
    return Measured(flags, frozenset([PYTHON]), frozenset(sources).difference(tracer.measured_files))


def from_reports(
    context: RunContext, reports: Sequence[Flagged], python: str | None
) -> tuple[Measured, list[Observation]]:
    index, changed = FileIndex(context.project), set(context.change.paths)
    files: dict[str, list[tuple[str, FileCoverage]]] = {flag: [] for flag, *_ in reports}
    traces: dict[str, dict[str, Trace]] = {flag: {} for flag, *_ in reports}
    observations = []
    for flag, path, read in reports:
        report, matched = read(), False
        matcher = FileMatcher(index, report, _report_folder(context, path))
        for name, content in (*report.files, *report.traces):
            found = matcher.candidates(name)
            matched = matched or bool(found)
            if len(found) > 1 and (affected := [path for path in found if path in changed]):
                facts = {"name": name, "candidates": NameList(found)}
                observations.append(Observation("coverage-ambiguous", facts, path=affected[0]))
            elif len(found) == 1 and isinstance(content, FileCoverage):
                files[flag].append((found[0], content))
            elif len(found) == 1 and isinstance(content, Trace):
                known = traces[flag].get(found[0])
                traces[flag][found[0]] = known.merged(content) if known else content
        if not matched:
            observations.append(Observation("coverage-stale", {"report": path, "name": name}, "foreign"))
    named = {path for each in files.values() for path, _ in each}
    traced = {path for each in traces.values() for path in each}
    languages = frozenset(filter(None, map(language_of, named | traced)))
    if not named and not traced:  # nothing was matched, and that must not look like nothing to measure
        languages = frozenset(filter(None, map(language_of, changed)))
    absent = [
        path
        for path in context.source_files(changed & context.project.files - named - traced)
        if language_of(path) == PYTHON and PYTHON in languages
    ]
    omitted: frozenset[str] = frozenset()
    unrun: Measurement = {}
    traced_python = {path for path in traced if language_of(path) in (PYTHON, None)}  # a script may have any name
    if asked := sorted({*absent, *traced_python}):
        with _any_tracer(context, python, asked) as tracer:
            omitted = frozenset(asked).difference(tracer.measured_files)
            unrun = _analysed(context, tracer, {path: Trace() for path in absent if path not in omitted})
            for flag, each in traces.items():
                wanted = {path: each[path] for path in tracer.measured_files if path in each}
                files[flag] += _analysed(context, tracer, wanted).items()
    is_test = context.project.is_test
    flags = {
        flag: merge_measurements([[(path, file) for path, file in each if not is_test(path)]])
        for flag, each in files.items()
    }
    return Measured(flags, languages, omitted - named, unrun, elsewhere=True), observations


def _report_folder(context: RunContext, report: Path) -> str:
    """Return the repository folder that holds a report, or the current folder for a report from anywhere else."""
    top, folder = context.project.top, report.absolute().parent.resolve()
    if not folder.is_relative_to(top):
        folder = context.settings.start
    return join_paths("", folder.relative_to(top).as_posix())


@contextmanager
def _any_tracer(context: RunContext, python: str | None, paths: Sequence[str]) -> Iterator[Tracer]:
    """The project's coverage.py knows its syntax and its plugins best, but reading reports does not require one."""
    for interpreter in (Interpreter.find(context.project, python), Interpreter(Path(sys.executable), context.project)):
        with closing(Inspector(interpreter)) as inspector:
            if tracer := probe_interpreter(inspector, paths)[1]:
                yield tracer
                return
    raise CannotCheck("coverage.py is missing from the environment of `checks`.", "Install Paddock again.")


def _analysed(context: RunContext, tracer: Tracer, traces: Mapping[str, Trace]) -> Measurement:
    if not traces:
        return {}
    memo = context.cache.read(_MEMO)
    entries = tracer.analyse(traces, memo)
    context.cache.write(_MEMO, json.dumps(dict(list(memo.items())[-len(traces) - _MEMO_SPARE :])))
    return {path: from_entry(entry) for path, entry in entries.items()}
