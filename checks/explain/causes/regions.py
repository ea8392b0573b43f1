"""Uses the CI system's markers to find the regions of a log that can contain the cause of the failure.

A region is usually the output of one step that failed.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from checks.explain.log_line import LogLine

# The values of `Region.likelihood`.
_FIRST_CHOICE = 1.0
_SECOND_CHOICE = 0.85
_ALLOWED_TO_FAIL = 0.6
_CLEANUP = 0.4

_MAX_ANNOTATION_LINES = 12  # an error annotation can have several lines, of which only the first is marked
# Words in the name of a step that usually runs even after a failure, such as "Upload logs" or "docker stop db".
_RUNS_AFTER_FAILURE = re.compile(
    r"clean|tear.?down|upload|artifact|report|summary|codecov|notify|logs?\b|\b(?:rm|p?kill|stop|down|prune|cat|tail)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Region:
    indexes: range
    """The indexes of the lines, including the CI system's notice of the failure if there is one."""
    likelihood: float = _FIRST_CHOICE
    """How likely the cause is to be here, from 0 to 1. The score of each line is multiplied by this."""
    step_start: int | None = None
    """The index of the line that starts the step and names it."""
    is_marked_failed: bool = False
    """Whether the CI system says that this step, or the whole job, failed."""


def find_suspect_regions(lines: Sequence[LogLine]) -> list[Region]:
    """Return the steps that failed, or no region at all if the job passed.

    If the CI system does not say which step failed, return the last step before the clean-up. In a log with no markers
    at all, that is the whole log.
    """
    failed_steps = _failed_steps(lines)
    roles = {line.role for line in lines}
    if "job-failed" not in roles:
        ended_without_failure = "job-ended" in roles and not failed_steps and "error-annotation" not in roles
        if "job-passed" in roles or ended_without_failure:
            return []
    return failed_steps or _guess_regions(lines)


def _failed_steps(lines: Sequence[LogLine]) -> list[Region]:
    failed_steps: list[Region] = []
    region_start = 0
    step_start = None
    in_cleanup = False
    ends_with_annotation = False  # whether the last output so far is an error annotation

    end_of_log = LogLine(0, "", "job-ended")
    for index, line in enumerate([*lines, end_of_log]):
        if line.is_from_command:
            if line.role == "error-annotation":
                ends_with_annotation = True
            elif ends_with_annotation and line.text:
                ends_with_annotation = _may_continue_annotation(lines, index)
            continue

        # A GitHub action that is not a script has no exit code in the log. It fails by ending with an error annotation.
        action_failed = ends_with_annotation and line.role in ("step-started", "cleanup-started", "job-ended")
        if line.role == "step-failed" or action_failed:
            region_end = index if action_failed else index + 1
            step_name = "" if step_start is None else lines[step_start].text
            likelihood = _likelihood(step_name, in_cleanup, is_first_failure=not failed_steps)
            failed_steps.append(Region(range(region_start, region_end), likelihood, step_start, is_marked_failed=True))
            region_start = region_end
            ends_with_annotation = False
        elif line.role == "step-started" and failed_steps and not in_cleanup:
            last_failure = failed_steps[-1]
            # `step_start` still refers to the previous step, which has just ended.
            if _shows_failure_was_allowed(lines, step_start, last_failure):
                failed_steps[-1] = replace(last_failure, likelihood=_ALLOWED_TO_FAIL)

        if line.role == "step-started":
            region_start = index
            step_start = index
        elif line.role in ("step-passed", "cleanup-started"):
            region_start = index + 1
            step_start = None
            ends_with_annotation = False
        if line.role == "cleanup-started":
            in_cleanup = True
    return failed_steps


def _may_continue_annotation(lines: Sequence[LogLine], index: int) -> bool:
    lines_before = lines[max(0, index - _MAX_ANNOTATION_LINES) : index]
    return any(line.role == "error-annotation" for line in lines_before)


def _likelihood(step_name: str, in_cleanup: bool, is_first_failure: bool) -> float:
    if in_cleanup:
        return _CLEANUP
    if is_first_failure:
        return _FIRST_CHOICE
    return _CLEANUP if _RUNS_AFTER_FAILURE.search(step_name) else _SECOND_CHOICE


def _shows_failure_was_allowed(lines: Sequence[LogLine], passed_step_start: int | None, failure: Region) -> bool:
    """Tell whether an ordinary step ran after `failure`. On GitHub, that happens only with `continue-on-error`."""
    if passed_step_start is None or passed_step_start < failure.indexes.stop:
        return False
    step_name = lines[passed_step_start].text
    return step_name.startswith("Run ") and not _RUNS_AFTER_FAILURE.search(step_name)


def _guess_regions(lines: Sequence[LogLine]) -> list[Region]:
    """Return the regions of a log in which no step is marked as failed."""
    cleanup_starts = [index for index, line in enumerate(lines) if line.role == "cleanup-started"]
    job_failures = [index for index, line in enumerate(lines) if line.role == "job-failed"]
    if cleanup_starts and cleanup_starts[0] > 0:
        end = cleanup_starts[0]
    elif job_failures:
        end = job_failures[0] + 1
    else:
        end = len(lines)
    step_starts = [index for index in range(end) if lines[index].role == "step-started"]
    last_step = step_starts[-1] if step_starts else None
    start = last_step or 0

    regions = [Region(range(start, end), _FIRST_CHOICE, last_step, is_marked_failed=bool(job_failures))]
    if start > 0 and _may_have_run_after_failure(lines, start):
        regions.append(Region(range(start), _SECOND_CHOICE))
    if job_failures and job_failures[0] >= end:
        # GitLab gives its reason for stopping the job, such as a time limit, after the clean-up.
        notice = job_failures[0]
        regions.append(Region(range(notice, notice + 1), _FIRST_CHOICE, last_step, is_marked_failed=True))
    return regions


def _may_have_run_after_failure(lines: Sequence[LogLine], step_start: int) -> bool:
    """Tell whether the last step of a Jenkins pipeline may belong to a `finally` block or to a parallel branch.

    Jenkins does not say which step failed, so in these cases an earlier step may be the one.
    """
    if not lines[step_start].text.startswith("[Pipeline]"):
        return False
    for line in lines[step_start : step_start + 2]:  # the step's marker, and the shell's echo of its command
        if line.role != "output" and _RUNS_AFTER_FAILURE.search(line.text):
            return True
    return any(line.text == "[Pipeline] parallel" for line in lines)
