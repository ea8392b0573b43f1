"""Works out patch and project coverage from a measurement, and compares the project's with the base's."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from checks.context import RunContext
from checks.core.change import ChangedFile
from checks.core.coverage import FileCoverage, Measurement, merge_measurements
from checks.core.languages import PYTHON, is_test_by_convention, language_of, may_hold_only_declarations, suffix_of
from checks.core.observation import Observation
from checks.core.report import Coverage, FilePatch, FlagCoverage, JsonModel, Totals, Unmeasured
from checks.python.project import Project
from checks.steps.coverage.measurements import Measured
from checks.steps.coverage.patch import file_patch, review_coverage, summed, totals, without_unused_scripts
from checks.steps.coverage.policy import CoverageKeys
from checks.steps.report_builder import ReportBuilder

_NOT_CODE = re.compile(r"\s*(?://|/\*|\*(?:\s|/|$)|#|[\s{}()\[\];,]*$)")


class Figures(JsonModel):
    """A commit's project figures."""

    commit: str
    project: Totals
    flags: dict[str, Totals]

    @classmethod
    def of_run(cls, commit: str, flags: Mapping[str, Measurement], project: Project) -> "Figures":
        """Return the figures of our own run, which measures every Python file whether or not it ran."""
        merged = without_unused_scripts(merge_measurements(each.items() for each in flags.values()), project)
        return cls.of_files(commit, flags, merged)

    @classmethod
    def of_files(cls, commit: str, flags: Mapping[str, Measurement], merged: Measurement) -> "Figures":
        """Return the figures of the files in `merged`."""
        by_flag = {}
        for flag, measurement in flags.items():
            if flag:
                by_flag[flag] = totals(file for path, file in measurement.items() if path in merged)
        return cls(commit=commit, project=totals(merged.values()), flags=by_flag)


@dataclass(frozen=True)
class CoverageData:
    """The data of the `coverage` step."""

    measured: Measured
    base: Figures | None = None
    """The project coverage of the base commit, if it is known."""
    ran_every_test: bool = True
    """Project coverage can be compared with the base's only if this is true."""
    ran_needed_tests: bool = True
    """True if every test that the change can affect ran to its end. Low patch coverage blocks only then."""
    carried_suites: Sequence[str] = ()
    """The suites that did not run in CI, whose coverage of unchanged files is taken from the base."""
    carried_flags: Collection[str] = ()
    """The flags under which no suite ran in CI, whose figures are those of the base."""


def head_figures(context: RunContext, measured: Measured) -> Figures:
    if measured.elsewhere:
        return Figures.of_files(context.change.head, measured.flags, measured.merged)
    return Figures.of_run(context.change.head, measured.flags, context.project)


def report_coverage(context: RunContext, data: CoverageData, report: ReportBuilder) -> None:
    measured, base, whole = data.measured, data.base, data.ran_every_test
    merged = measured.merged
    present = {file.path: file for file in context.change.files if file.status != "deleted" and file.added_lines}
    patches: list[FilePatch] = []
    by_flag: dict[str, list[FilePatch]] = {flag: [] for flag in measured.flags if flag}
    unmeasured = []
    for path in context.own_files(_code_among(present, merged)):
        name, source = language_of(path) or suffix_of(path), context.project.source(path)
        statements = context.project.statement_first_lines(path) if name == PYTHON else None
        if not (changed := _changed_code(present[path], statements)):
            continue
        if path in measured.omitted:
            unmeasured.append(Unmeasured(path=path, language=name, lines=len(changed), omitted=True))
            continue
        if measured.elsewhere and path in merged and _is_stale(merged[path], source, statements):
            report.observations.append(Observation("coverage-stale", path=path))
        # A file that the reports lack never ran, provided that they measure its language and that it can run.
        if path not in merged and (name not in measured.languages or may_hold_only_declarations(path, source)):
            unmeasured.append(Unmeasured(path=path, language=name, lines=len(changed)))
            continue
        file = merged.get(path) or measured.absent.get(path) or FileCoverage.of((), changed.values())
        patches += filter(None, [file_patch(path, changed, file)])
        for flag, flagged in by_flag.items():
            if path in measured.flags[flag]:
                flagged += filter(None, [file_patch(path, changed, measured.flags[flag][path])])

    head = head_figures(context, measured)
    comparable = base if base and whole and base.flags.keys() == head.flags.keys() else None
    obstacle: Literal["other-suites", "no-base"] = "other-suites" if base else "no-base"
    report.coverage = Coverage(
        patch=summed(patches),
        files=patches,
        threshold=CoverageKeys.of(context.policy).coverage.threshold,
        project=head.project if measured.flags else None,
        base=comparable.project if comparable else None,
        comparison="comparable" if comparable else obstacle if whole else "partial-run",
        flags=[
            FlagCoverage(
                name=flag,
                patch=summed(flagged),
                project=base.flags[flag] if base and flag in data.carried_flags else head.flags[flag],
                carried=flag in data.carried_flags,
                base=comparable.flags[flag] if comparable else None,
            )
            for flag, flagged in by_flag.items()
        ],
        not_measured=unmeasured,
        carried_suites=list(data.carried_suites),
        base_commit=comparable.commit if comparable else None,
    )
    report.observations += review_coverage(report.coverage, data.ran_needed_tests)


def _code_among(paths: Iterable[str], measurement: Measurement) -> Iterator[str]:
    """Yield the files that the measurement lists, whatever their suffix, and the code that it might have listed."""
    measured_suffixes = set(map(suffix_of, measurement)) - {""}
    for path in paths:
        may_be_code = language_of(path) is not None or suffix_of(path) in measured_suffixes
        is_test = language_of(path) != PYTHON and is_test_by_convention(path)  # pytest decides which Python is a test
        if path in measurement or (may_be_code and not is_test):
            yield path


def _changed_code(file: ChangedFile, statements: Mapping[int, int] | None) -> dict[int, int]:
    """Each changed line of code, with the first line of its statement. Outside Python, a line is a statement."""
    if statements is None:
        return {line: line for line, text in file.added_lines.items() if not _NOT_CODE.match(text)}
    return {line: statements[line] for line in file.added_lines if line in statements}


def _is_stale(file: FileCoverage, source: str, statements: Mapping[int, int] | None) -> bool:
    """Whether the report counts a line where this tree has no code, and so was made from another tree."""
    lines = {line for line in (*file.ran, *file.missed) if line > 1}  # some tools mark an empty file's first line
    return max(lines, default=0) > source.count("\n") + 1 if statements is None else not lines <= statements.keys()
