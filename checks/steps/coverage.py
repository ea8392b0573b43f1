"""The `coverage` step: patch and project figures, and the comparison with the base."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from pydantic import ValidationError

from checks.model.change import ChangedFile, PullRequest
from checks.model.coverage import FileCoverage, Measurement, merge
from checks.model.finding import Observation
from checks.model.languages import PYTHON, is_test_by_convention, language, may_hold_only_declarations, suffix
from checks.model.project import Project
from checks.model.report import Coverage, FilePatch, FlagCoverage, Part, Report, Totals, Unmeasured
from checks.rules.patch import file_patch, review_coverage, summed, totals, without_unused_scripts
from checks.sources.python_text import first_lines
from checks.steps.draft import Draft
from checks.steps.measure import Flagged, Measured, from_reports, own_files
from checks.steps.work import Work

_NOT_CODE = re.compile(r"\s*(?://|/\*|\*(?:\s|/|$)|#|[\s{}()\[\];,]*$)")


class Figures(Part):
    """A commit's project figures."""

    commit: str
    project: Totals
    flags: dict[str, Totals]

    @classmethod
    def of_run(cls, commit: str, flags: Mapping[str, Measurement], project: Project) -> "Figures":
        """Return the figures of our own run, which measures every Python file whether or not it ran."""
        merged = without_unused_scripts(merge(each.items() for each in flags.values()), project)
        return cls.of_files(commit, flags, merged)

    @classmethod
    def of_files(cls, commit: str, flags: Mapping[str, Measurement], merged: Measurement) -> "Figures":
        """Return the figures of the files in `merged`."""
        by_flag = {}
        for flag, measurement in flags.items():
            if flag:
                by_flag[flag] = totals(file for path, file in measurement.items() if path in merged)
        return cls(commit=commit, project=totals(merged.values()), flags=by_flag)


def coverage_only(work: Work, reports: Sequence[Flagged], python: str | None) -> Report:
    draft = Draft(work.settings, work, PullRequest(target=work.target))
    work.scope  # noqa: B018 - worked out while a large report is still being read
    measured, draft.observations = from_reports(work, reports, python)
    _measure_with_cache(draft, work, measured)
    return draft.report()


def cover_run(draft: Draft, work: Work, measured: Measured, for_post: bool, by_name: bool) -> None:
    """Of our own run. `by_name`: suites were asked for, so others may have been at risk."""
    if for_post:
        draft.lines = measured.lines()
        return
    ended = all(suite.status in ("passed", "failed") for suite in draft.suites)
    whole = ended and not draft.left_out and all(suite.whole for suite in draft.suites)
    _measure_with_cache(draft, work, measured, whole, finished=ended and not (by_name and draft.left_out))


def _measure_with_cache(
    draft: Draft, work: Work, measured: Measured, whole: bool = True, finished: bool = True
) -> None:
    """Takes the base's figures from the cache, and leaves the head's there."""
    origin = "reports" if measured.elsewhere else "tests"  # figures of one are never compared with those of the other
    try:
        base = Figures.model_validate(work.cache.read(f"coverage/{work.change.merge_base}-{origin}.json"))
    except ValidationError:
        base = None
    head = measure(draft, work, measured, base, whole, finished)
    if whole and not work.change.dirty and measured.flags:
        work.cache.write(f"coverage/{head.commit}-{origin}.json", head.model_dump_json())


def measure(draft: Draft, work: Work, measured: Measured, base: Figures | None, whole: bool, finished: bool) -> Figures:
    """`whole`: every test ran. `finished`: every test that the change puts at risk ran to its end."""
    merged = merge(each.items() for each in measured.flags.values())
    present = {file.path: file for file in work.change.files if file.status != "deleted" and file.added}
    patches: list[FilePatch] = []
    by_flag: dict[str, list[FilePatch]] = {flag: [] for flag in measured.flags if flag}
    unmeasured = []
    for path in own_files(work, _code_among(present, merged)):
        name, source = language(path) or suffix(path), work.project.source(path)
        statements = first_lines(source) if name == PYTHON else None
        if not (changed := _changed_code(present[path], statements)):
            continue
        if path in measured.omitted:
            unmeasured.append(Unmeasured(path=path, language=name, lines=len(changed), omitted=True))
            continue
        if measured.elsewhere and path in merged and _is_stale(merged[path], source, statements):
            draft.observations.append(Observation("coverage-stale", path=path))
        # A file that the reports lack never ran, provided that they measure its language and that it can run.
        if path not in merged and (name not in measured.languages or may_hold_only_declarations(path, source)):
            unmeasured.append(Unmeasured(path=path, language=name, lines=len(changed)))
            continue
        file = merged.get(path) or measured.absent.get(path) or FileCoverage.of((), changed.values())
        patches += filter(None, [file_patch(path, changed, file)])
        for flag, flagged in by_flag.items():
            if path in measured.flags[flag]:
                flagged += filter(None, [file_patch(path, changed, measured.flags[flag][path])])

    if measured.elsewhere:
        head = Figures.of_files(work.change.head, measured.flags, merged)
    else:
        head = Figures.of_run(work.change.head, measured.flags, work.project)
    comparable = base if base and whole and base.flags.keys() == head.flags.keys() else None
    obstacle: Literal["other-suites", "no-base"] = "other-suites" if base else "no-base"
    draft.coverage = Coverage(
        patch=summed(patches),
        files=patches,
        threshold=work.settings.policy.coverage.threshold,
        project=head.project if measured.flags else None,
        base=comparable.project if comparable else None,
        comparison="comparable" if comparable else obstacle if whole else "partial-run",
        flags=[
            FlagCoverage(
                name=flag,
                patch=summed(flagged),
                project=head.flags[flag],
                base=comparable.flags[flag] if comparable else None,
            )
            for flag, flagged in by_flag.items()
        ],
        not_measured=unmeasured,
        base_commit=comparable.commit if comparable else None,
    )
    draft.steps.append("coverage")
    draft.observations += review_coverage(draft.coverage, finished)
    return head


def _code_among(paths: Iterable[str], measurement: Measurement) -> Iterator[str]:
    """Yield the files that the measurement lists, whatever their suffix, and the code that it might have listed."""
    measured_suffixes = set(map(suffix, measurement)) - {""}
    for path in paths:
        may_be_code = language(path) is not None or suffix(path) in measured_suffixes
        is_test = language(path) != PYTHON and is_test_by_convention(path)  # pytest decides which Python is a test
        if path in measurement or (may_be_code and not is_test):
            yield path


def _changed_code(file: ChangedFile, statements: Mapping[int, int] | None) -> dict[int, int]:
    """Each changed line of code, with the first line of its statement. Outside Python, a line is a statement."""
    if statements is None:
        return {line: line for line, text in file.added.items() if not _NOT_CODE.match(text)}
    return {line: statements[line] for line in file.added if line in statements}


def _is_stale(file: FileCoverage, source: str, statements: Mapping[int, int] | None) -> bool:
    """Whether the report counts a line where this tree has no code, and so was made from another tree."""
    lines = {line for line in (*file.ran, *file.missed) if line > 1}  # some tools mark an empty file's first line
    return max(lines, default=0) > source.count("\n") + 1 if statements is None else not lines <= statements.keys()
