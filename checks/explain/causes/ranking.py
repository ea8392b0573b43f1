"""Picks the line that best shows why the job failed.

A line's weight depends on its wording alone. Its score is that weight adjusted for the line's position: a cause tends
to be near the end of its step, and to have no message of success after it.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from checks.explain.causes.regions import Region
from checks.explain.causes.weighted_log import WeightedLog
from checks.explain.causes.weights import CERTAIN, ERROR_LABEL, FAILURE_WORD, STRONG, WEAK, is_stack_frame

# An unknown error gains weight for each of the next few lines that is a stack frame or has a weight of its own.
_SUPPORTING_LINES = 3
_WEIGHT_PER_SUPPORTING_LINE = 0.35

# Far from the end of its step, a line keeps only a share of its weight.
_SHARE_KEPT_BY_FAILED_TEST = 0.85  # a test run goes on after a failed test, so distance means little
_SHARE_KEPT_BY_STRONG_LINE = 0.7
_MAX_SHARE_KEPT_BY_OTHER_LINE = 0.55
_FULL_SHARE_WEIGHT = 8.5  # any other line keeps the square of its weight divided by this
_HALF_DECAY_LINES = 40  # at this distance from the end, a line has lost half of what it can lose

_FACTOR_AFTER_SUCCESS = 0.4  # the step went on to succeed, so it probably recovered from this error
_FACTOR_FOR_FAILURE_NOTICE = 0.8  # a notice such as "exit code 137" says less than the command's own message

# Errors are part of one series if they are at most this many lines apart.
_MAX_GAP_BETWEEN_KNOWN_ERRORS = 150
_MAX_GAP_BETWEEN_UNKNOWN_ERRORS = 3

# A line with which a build, an installation or a test run says that it succeeded.
_SUCCESS = re.compile(
    r"\W*(?:Successfully (?:installed|built)|BUILD SUCCESS|All tests passed|All checks passed|100% tests passed"
    r"|\d+ passed(?!.*(?:failed|error)).* in [\d.]+s|Build files have been written|OK$|OK \(|Finished .* target\(s\))"
)


class Candidate(NamedTuple):
    """A line that may show the cause."""

    score: float
    line_index: int
    region: Region


def best_candidate(log: WeightedLog, regions: Sequence[Region]) -> Candidate | None:
    """Return the line with the highest score, or None if no line in `regions` has a weight.

    If that line is one of a series of errors, return the first of the series, with the same score.
    """
    candidates: list[Candidate] = []
    for region in regions:
        candidates += _score_lines(log, region)
    if not candidates:
        return None
    best = max(candidates, key=lambda candidate: candidate.score)
    return Candidate(best.score, _first_of_series(log, best.line_index, best.region), best.region)


def _score_lines(log: WeightedLog, region: Region) -> Iterator[Candidate]:
    """Yield a candidate for each line that has a weight, from the last to the first."""
    success_follows = False
    for index in reversed(region.indexes):
        if log.weights[index]:
            yield Candidate(_score(log, index, region, success_follows), index, region)
        if not success_follows and _SUCCESS.match(log.texts[index]):
            success_follows = True


def _score(log: WeightedLog, index: int, region: Region, success_follows: bool) -> float:
    weight = log.weights[index]
    kind = log.kind(index)
    if kind is None and weight >= FAILURE_WORD:
        weight += _WEIGHT_PER_SUPPORTING_LINE * _count_supporting_lines(log, index, region)

    # This factor is 1 at the end of the region, and falls towards `share_kept` with the distance from there.
    share_kept = _share_kept_far_from_end(weight, kind)
    distance = log.distance(index, region.indexes[-1])
    position_factor = share_kept + (1 - share_kept) * _HALF_DECAY_LINES / (_HALF_DECAY_LINES + distance)

    score = weight * region.likelihood * position_factor
    if success_follows and kind != "test-failure":
        score *= _FACTOR_AFTER_SUCCESS
    if weight < CERTAIN and log.lines[index].is_failure_notice:
        score *= _FACTOR_FOR_FAILURE_NOTICE
    return score


def _count_supporting_lines(log: WeightedLog, index: int, region: Region) -> int:
    following = range(index + 1, min(index + 1 + _SUPPORTING_LINES, region.indexes.stop))
    return sum(1 for other in following if log.weights[other] >= WEAK or is_stack_frame(log.texts[other]))


def _share_kept_far_from_end(weight: float, kind: str | None) -> float:
    if kind == "test-failure":
        return _SHARE_KEPT_BY_FAILED_TEST
    if weight >= STRONG:
        return _SHARE_KEPT_BY_STRONG_LINE
    # Lines with a low weight occur all over a log, so they count for very little unless they are near the end.
    return min(_MAX_SHARE_KEPT_BY_OTHER_LINE, (weight / _FULL_SHARE_WEIGHT) ** 2)


def _first_of_series(log: WeightedLog, index: int, region: Region) -> int:
    """Return the first of a series of errors that ends at `index`. Later errors tend to follow from the first."""
    match = log.known.get(index)
    if match and not match.cause.prefer_first:
        return index
    max_gap = _MAX_GAP_BETWEEN_KNOWN_ERRORS if match else _MAX_GAP_BETWEEN_UNKNOWN_ERRORS

    first = index
    for earlier in reversed(range(region.indexes.start, index)):
        if log.distance(earlier, first) > max_gap or _SUCCESS.match(log.texts[earlier]):
            break
        if match:
            is_in_series = _is_like_known_error(log, earlier, index)
        else:
            is_in_series = _is_like_unknown_error(log, earlier, first)
        if is_in_series:
            first = earlier
    return first


def _is_like_known_error(log: WeightedLog, earlier: int, later: int) -> bool:
    if earlier not in log.known:
        return False
    earlier_cause = log.known[earlier].cause
    later_cause = log.known[later].cause
    if not earlier_cause.prefer_first or log.weights[earlier] < later_cause.weight:
        return False
    # The findings in a report of `checks` have the weight CERTAIN, and form one series whatever their kinds are.
    return earlier_cause.kind == later_cause.kind or later_cause.weight == CERTAIN


def _is_like_unknown_error(log: WeightedLog, earlier: int, later: int) -> bool:
    """Tell whether the earlier line is an error too. If the later line has a label, it needs one as well."""
    weight = log.weights[earlier]
    return weight >= FAILURE_WORD and weight >= min(ERROR_LABEL, log.weights[later])
