"""Traces an error back to the failure that it is a symptom of.

For example, a client's "connection refused" is only a symptom if the server has just run out of memory.
"""

import re
from dataclasses import dataclass
from itertools import chain

from checks.explain.causes.weighted_log import WeightedLog


@dataclass(frozen=True)
class _Symptom:
    pattern: re.Pattern[str]
    root_kinds: frozenset[str]
    """The kinds of known cause that can produce this symptom."""
    max_distance: int
    """How many lines the root cause can be away from the symptom."""


_SYMPTOMS = (
    # A package is not found because its mirror cannot be reached.
    _Symptom(
        re.compile(r"Could not (?:find a version|resolve|find artifact)|No matching|Unable to locate"),
        root_kinds=frozenset({"network"}),
        max_distance=12,
    ),
    # A process loses contact with another process, because that one has died.
    _Symptom(
        re.compile(
            r"(?i)connection ?(?:refused|reset|error)|ECONNREFUSED|(?:not|failed to) (?:start|connect|ready|come up)"
            r"|broken ?pipe|nccl|\b(?:died|crashed)\b|exited unexpectedly|exit code 137"
        ),
        root_kinds=frozenset({"port", "out-of-memory", "gpu-memory", "gpu-unavailable", "disk-full", "cuda", "crash"}),
        max_distance=5000,
    ),
)


def find_root_cause(log: WeightedLog, index: int, within: range) -> int | None:
    """Return the index of the line that the error at `index` is a symptom of, or None if there is no such line."""
    kind = log.kind(index)
    for symptom in _SYMPTOMS:
        # A line such as "exit code 137" has the kind `out-of-memory`, but another line may say why it was killed.
        is_root_cause_itself = kind in symptom.root_kinds and kind != "out-of-memory"
        if is_root_cause_itself or not symptom.pattern.search(log.texts[index]):
            continue
        lines_before = reversed(range(within.start, index))
        lines_after = range(index + 1, within.stop)  # pytest prints a test's captured output after the test's error
        for other in chain(lines_before, lines_after):
            if log.kind(other) in symptom.root_kinds and abs(log.distance(other, index)) <= symptom.max_distance:
                return other
    return None
