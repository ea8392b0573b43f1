"""Gathers measurements, by flag and by repository path, from our own run or from reports made elsewhere."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from checks.model.coverage import Branch, FileCoverage, Measurement, RawReport, Trace, merge
from checks.model.errors import CannotCheck
from checks.model.finding import Observation
from checks.model.languages import PYTHON, language
from checks.model.paths import PathSet, join
from checks.model.report import FileLines, Lines
from checks.sources.coverage.coverage_json import from_entry
from checks.sources.coverage.names import FileIndex, FileMatcher
from checks.steps.work import Work
from checks.testing.inspector import Inspector
from checks.testing.interpreter import Interpreter
from checks.testing.tracing import Traced, Tracer, probe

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
        flag: merge(
            [(path, file(lines)) for path, lines in part.flags.get(flag, {}).items() if wanted(path)] for part in parts
        )
        for flag in sorted({flag for part in parts for flag in part.flags})
    }


def source_files(work: Work, paths: Iterable[str]) -> list[str]:
    """The project's own code among `paths`: no tests, no docs, and nothing that the policy excludes."""
    return own_files(work, filter(language, paths))


def own_files(work: Work, paths: Iterable[str]) -> list[str]:
    """Return those of `paths`, of any type, that are in the project and are not tests, docs or excluded by policy."""
    project = work.project
    excluded = PathSet(work.settings.policy.coverage.exclude, project.root)
    return sorted(
        path
        for path in paths
        if project.owns(path) and not project.is_test(path) and path not in project.docs and path not in excluded
    )


def python_sources(work: Work) -> list[str]:
    return source_files(work, (path for path in work.project.files if language(path) == PYTHON))


def from_run(work: Work, traced: Traced | None, sources: Sequence[str]) -> Measured:
    """Where no suite ran, nothing is measured."""
    if traced is None:
        return Measured({}, frozenset())
    tracer, top = traced.tracer, work.project.top
    flags = {
        flag: _analysed(work, tracer, {path: traces.get(str(top / path), Trace()) for path in tracer.measured})
        for flag, traces in traced.flags.items()
    }
    return Measured(flags, frozenset([PYTHON]), frozenset(sources).difference(tracer.measured))


def from_reports(work: Work, reports: Sequence[Flagged], python: str | None) -> tuple[Measured, list[Observation]]:
    index, changed = FileIndex(work.project), set(work.change.paths)
    files: dict[str, list[tuple[str, FileCoverage]]] = {flag: [] for flag, *_ in reports}
    traces: dict[str, dict[str, Trace]] = {flag: {} for flag, *_ in reports}
    observations = []
    for flag, path, read in reports:
        report, matched = read(), False
        matcher = FileMatcher(index, report, _report_folder(work, path))
        for name, content in (*report.files, *report.traces):
            found = matcher.candidates(name)
            matched = matched or bool(found)
            if len(found) > 1 and (affected := [path for path in found if path in changed]):
                facts = {"name": name, "candidates": work.settings.say.some(found)}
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
    languages = frozenset(filter(None, map(language, named | traced)))
    if not named and not traced:  # nothing was matched, and that must not look like nothing to measure
        languages = frozenset(filter(None, map(language, changed)))
    absent = [
        path
        for path in source_files(work, changed & work.project.files - named - traced)
        if language(path) == PYTHON and PYTHON in languages
    ]
    omitted: frozenset[str] = frozenset()
    unrun: Measurement = {}
    traced_python = {path for path in traced if language(path) in (PYTHON, None)}  # a script may have any name
    if asked := sorted({*absent, *traced_python}):
        with _any_tracer(work, python, asked) as tracer:
            omitted = frozenset(asked).difference(tracer.measured)
            unrun = _analysed(work, tracer, {path: Trace() for path in absent if path not in omitted})
            for flag, each in traces.items():
                wanted = {path: each[path] for path in tracer.measured if path in each}
                files[flag] += _analysed(work, tracer, wanted).items()
    is_test = work.project.is_test
    flags = {flag: merge([[(path, file) for path, file in each if not is_test(path)]]) for flag, each in files.items()}
    return Measured(flags, languages, omitted - named, unrun, elsewhere=True), observations


def _report_folder(work: Work, report: Path) -> str:
    """Return the repository folder that holds a report, or the current folder for a report from anywhere else."""
    top, folder = work.project.top, report.absolute().parent.resolve()
    if not folder.is_relative_to(top):
        folder = work.settings.start
    return join("", folder.relative_to(top).as_posix())


@contextmanager
def _any_tracer(work: Work, python: str | None, paths: Sequence[str]) -> Iterator[Tracer]:
    """The project's coverage.py knows its syntax and its plugins best, but reading reports does not require one."""
    for interpreter in (Interpreter.chosen(work.project, python), Interpreter(Path(sys.executable), work.project)):
        with closing(Inspector(interpreter)) as inspector:
            if tracer := probe(inspector, paths)[1]:
                yield tracer
                return
    raise CannotCheck("coverage.py is missing from the environment of `checks`.", "Install Paddock again.")


def _analysed(work: Work, tracer: Tracer, traces: Mapping[str, Trace]) -> Measurement:
    if not traces:
        return {}
    memo = work.cache.read(_MEMO)
    entries = tracer.analysed(traces, memo)
    work.cache.write(_MEMO, json.dumps(dict(list(memo.items())[-len(traces) - _MEMO_SPARE :])))
    return {path: from_entry(entry) for path, entry in entries.items()}
