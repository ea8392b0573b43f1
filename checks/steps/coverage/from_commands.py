"""Adds the coverage reports that the policy's commands wrote to the coverage of the suites."""

import posixpath
from collections.abc import Sequence

from checks.context import RunContext
from checks.core.coverage import merge_by_path
from checks.core.errors import CannotCheck
from checks.core.observation import Observation
from checks.core.temporary import temporary_folder
from checks.steps.commands.results import WrittenCoverage
from checks.steps.coverage.external_reports import ReportFile, measure_reports
from checks.steps.coverage.measurements import Measurements


def add_command_coverage(
    context: RunContext, suites: Measurements | None, reports: Sequence[WrittenCoverage]
) -> tuple[Measurements | None, list[Observation]]:
    """A report that cannot be read gives an observation, so that the results of the other steps are not lost."""
    observations = []
    combined = suites
    for report in reports:
        with temporary_folder() as folder:
            file = folder / posixpath.basename(report.path)
            file.write_bytes(report.content)
            try:
                measured, found = measure_reports(context, [ReportFile(file, report.flag, report.path)])
            except CannotCheck as error:
                cause = error.cause.replace(str(file), report.path).rstrip(".")
                observations.append(Observation("command-failed", {"name": report.flag, "cause": cause}))
                continue
        observations += found
        combined = _joined(combined, measured) if combined and combined.by_flag else measured
    return combined, observations


def _joined(first: Measurements, second: Measurements) -> Measurements:
    by_flag = dict(first.by_flag)
    for flag, files in second.by_flag.items():
        by_flag[flag] = merge_by_path(by_flag.get(flag, {}).items(), files.items())
    return Measurements(
        by_flag,
        first.languages | second.languages,
        (first.omitted_paths | second.omitted_paths) - first.merged.keys() - second.merged.keys(),
        {**second.unreported_files, **first.unreported_files},
        is_external=first.is_external,
        is_patch_only=first.is_patch_only,
    )
