"""Decides why a job failed, by putting the other modules of this package together.

1. `weighted_log.py` gives each line a weight, which says how much its wording looks like the cause of a failure.
2. `regions.py` narrows the search to the steps that failed.
3. `ranking.py` picks the best line in those steps, and `symptoms.py` checks whether another error led to it.
4. `sections.py` and `tracebacks.py` add the name of the failed test and the `file:line`.
5. `excerpt.py` chooses the lines to quote.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from checks.explain.causes.excerpt import choose_excerpt
from checks.explain.causes.known import KnownCause, KnownMatch
from checks.explain.causes.passing_log import familiar_lines
from checks.explain.causes.ranking import Candidate, best_candidate
from checks.explain.causes.regions import Region, find_suspect_regions
from checks.explain.causes.sections import find_error_below, find_heading, full_name
from checks.explain.causes.symptoms import find_root_cause
from checks.explain.causes.tracebacks import find_location, find_traceback_start
from checks.explain.causes.weighted_log import WeightedLog
from checks.explain.causes.weights import CONSEQUENCE
from checks.explain.explanation import MAX_EXCERPT_LINES, NO_FAILURE
from checks.explain.log_line import LogLine

# The score that a line needs to be named as the cause. Weak evidence is enough if the job is known to have failed.
_MIN_SCORE_IF_JOB_FAILED = 1.6
_MIN_SCORE_OTHERWISE = 2.5
_FINAL_LINES = 5  # a tool that stops because of an error says so within this many lines of the end
_MAX_OUTPUT_OF_REPORTING_STEP = 5  # lines; a step that prints more does work of its own

_UNKNOWN_ERROR = KnownMatch(KnownCause(kind="error", weight=0))
# In a failed test, an error of one of these kinds is just how the test failed. A full disk, for example, is more.
_ORDINARY_KINDS = (None, "error", "exception", "compile", "test-failure")
# The kinds of failure that a job may note in one step, and fail for in a later step.
_KINDS_REPORTED_LATER = ("test-failure", "collection", "baseline", "coverage")


@dataclass(frozen=True)
class Diagnosis:
    """The cause of a failure, before it is put into words."""

    kind: str
    index: int
    """The index of the line that shows the cause best."""
    excerpt: range
    """The indexes of the lines to quote."""
    rerun: bool = False
    """Whether running the same commit again can help."""
    message: str | None = None
    """The error message, as the log gives it."""
    subject: str | None = None
    """What failed: a test, a module, a host, a port or a step."""
    location: str | None = None
    """The test or the `file:line` in which the error happened."""


def diagnose(lines: Sequence[LogLine], passing: Sequence[LogLine] = ()) -> Diagnosis:
    """Find the cause of the failure in `lines`, of which at least one must not be blank.

    `passing` is the log of a run of the same job that passed.
    """
    log = WeightedLog.of(lines, familiar_lines(lines, passing) if passing else ())
    regions = find_suspect_regions(lines)
    failed_step = _failed_step(log, regions)

    candidate = best_candidate(log, regions)
    min_score = _MIN_SCORE_IF_JOB_FAILED if failed_step else _MIN_SCORE_OTHERWISE
    if candidate and candidate.score >= min_score:
        return _diagnose_error(log, candidate)
    if failed_step:
        return _diagnose_earlier_failure(log, failed_step) or _diagnose_step_without_error(log, failed_step)
    return _diagnose_log_without_failure(log, regions)


def _failed_step(log: WeightedLog, regions: Sequence[Region]) -> Region | None:
    """Return the region that most likely failed the job, or None if nothing says that the job failed."""
    marked_regions = [region for region in regions if region.is_marked_failed]
    if marked_regions:
        return max(marked_regions, key=lambda region: region.likelihood)
    if not regions:
        return None
    # The CI system does not say that the job failed, but a tool may, as in "make: *** [all] Error 2".
    final_weights = [log.weights[index] for index in regions[0].indexes[-_FINAL_LINES:]]
    return regions[0] if CONSEQUENCE in final_weights else None


def _diagnose_error(log: WeightedLog, candidate: Candidate) -> Diagnosis:
    """Describe the best candidate. A heading is a line that names what failed, such as `____ test_add ____`."""
    within = candidate.region.indexes
    error = candidate.line_index
    heading = find_heading(log, error, within)
    name = None
    if heading is not None:
        name = full_name(log, heading)
        error = _best_line_of_section(log, heading, error, within)

    root_cause = find_root_cause(log, error, within)
    if root_cause is not None:
        error = root_cause
        heading = None

    # A heading with no error below it may come after the test's output, so the excerpt should not start there.
    has_heading_above = heading is not None and heading != error
    report_start = heading if has_heading_above else find_traceback_start(log, error)
    excerpt = choose_excerpt(log, error, within, report_start)

    match = log.known.get(error, _UNKNOWN_ERROR)
    message: str | None = match.message or log.texts[error]
    if heading is not None and _heading_gives_the_kind(log, heading, error):
        if error == heading and name:
            message = None  # quoting the heading would only repeat the name
        cause = log.known[heading].cause
        return Diagnosis(cause.kind, error, excerpt, cause.rerun, message, subject=name)

    if match.cause.kind == "test-failure" and match.subject:
        message = match.message  # quoting the whole line would repeat the test's name
    location = match.location or find_location(log, error) or name
    return Diagnosis(match.cause.kind, error, excerpt, match.cause.rerun, message, match.subject, location)


def _best_line_of_section(log: WeightedLog, heading: int, candidate: int, within: range) -> int:
    """Return the line that says why the test below `heading` failed. `candidate` is the line with the best score."""
    if not log.is_heading(candidate) and log.kind(candidate) not in _ORDINARY_KINDS:
        return candidate
    error = find_error_below(log, heading, within)
    if error is not None:
        return error
    return heading if log.is_heading(candidate) else candidate


def _heading_gives_the_kind(log: WeightedLog, heading: int, error: int) -> bool:
    """Tell whether the heading's kind says more than the kind of the error below it.

    A failed test that raises an exception is a `test-failure`, but one that finds the disk full is a `disk-full`.
    """
    heading_kind = log.kind(heading)
    if error == heading or heading_kind == "collection":
        return True
    return heading_kind != "error" and log.kind(error) in _ORDINARY_KINDS


def _diagnose_earlier_failure(log: WeightedLog, failed_step: Region) -> Diagnosis | None:
    """Look for the cause before a failed step that only reports it.

    Some jobs note that tests failed, upload their results, and only then fail, in a step that does nothing else.
    """
    output_lines = sum(1 for index in failed_step.indexes if log.lines[index].role == "output")
    if output_lines > _MAX_OUTPUT_OF_REPORTING_STEP:
        return None
    everything_before = Region(range(failed_step.indexes.start))
    candidate = best_candidate(log, [everything_before])
    if candidate is None or log.kind(candidate.line_index) not in _KINDS_REPORTED_LATER:
        return None
    return _diagnose_error(log, candidate)


def _diagnose_step_without_error(log: WeightedLog, failed_step: Region) -> Diagnosis:
    """Name a step that failed although none of its lines looks like an error, and quote its last output."""
    step_name = None
    if failed_step.step_start is not None:
        step_name = log.texts[failed_step.step_start].removeprefix("Run ").removeprefix("$ ")
    index = _last_output(log, failed_step.indexes)
    excerpt = choose_excerpt(log, index, failed_step.indexes)
    return Diagnosis("exit", index, excerpt, message=log.texts[index], subject=step_name)


def _diagnose_log_without_failure(log: WeightedLog, regions: Sequence[Region]) -> Diagnosis:
    """Quote the end of a log that either passed or stops before the job's end."""
    whole_log = range(len(log.lines))
    index = _last_output(log, whole_log)
    excerpt = choose_excerpt(log, index, whole_log)
    roles = {line.role for line in log.lines}
    reached_its_end = not regions or "cleanup-started" in roles or "job-ended" in roles
    if "job-started" in roles and not reached_its_end:
        return Diagnosis("cut-off", index, excerpt, rerun=True, message=log.texts[index])
    return Diagnosis(NO_FAILURE, index, excerpt)


def _last_output(log: WeightedLog, within: range) -> int:
    """Return the last line that a command printed. If there is none near the end, return the last line with text."""
    lines_with_text = [index for index in within if log.texts[index]]
    if not lines_with_text:
        return within[-1]
    for index in reversed(lines_with_text[-MAX_EXCERPT_LINES:]):
        if log.lines[index].role == "output":
            return index
    return lines_with_text[-1]
