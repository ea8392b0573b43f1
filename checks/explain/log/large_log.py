"""Chooses which lines of a large log are worth parsing, so that a log of any size takes little time and memory.

The tail of the log is always kept. For a log of ordinary size, that is all of it. From the part before the tail, this
module keeps the lines that lead up to the first few failed steps, and the passages around the lines that look most
like an error.

A log can have millions of lines. So the code here searches whole chunks with the methods of `bytes`, which run in C,
and avoids Python loops over every line.
"""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from string import ascii_lowercase, ascii_uppercase, digits
from typing import NamedTuple

from checks.explain.log.ci_systems import STEP_FAILURE_MARKER, STEP_START_MARKERS
from checks.explain.log.stream import Chunk, shorten_line

# A line's number and its bytes.
NumberedLine = tuple[int, bytes]

_MAX_TAIL_BYTES = 1536 * 1024
_MAX_TAIL_LINES = 20_000
_MAX_FAILED_STEPS = 3
_LINES_BEFORE_FAILURE = 3000
_MAX_PASSAGES = 60
_PASSAGE_CONTEXT_LINES = 19  # on each side of the error, so that any 20-line excerpt around it is available
# Weighing a line is slow, so only a few lines of each chunk are weighed.
_MAX_CANDIDATES_PER_KEYWORD = 4
_MAX_CANDIDATES_PER_CHUNK = 16

_TO_LOWER_CASE = bytes.maketrans(ascii_uppercase.encode(), ascii_lowercase.encode())


def select_lines(
    chunks: Iterable[Chunk], keywords: Sequence[bytes], weigh: Callable[[bytes], float]
) -> list[NumberedLine]:
    """Return the lines to keep, in order.

    Before the tail, a line is considered only if it contains one of the lower-case `keywords`. `weigh` then says how
    much the line looks like the cause of a failure.
    """
    sample = _SampleBeforeTail(keywords, weigh)
    tail: deque[Chunk] = deque()
    for chunk in chunks:
        tail.append(chunk)
        while len(tail) > 1 and _is_too_long(tail):
            sample.add(tail.popleft())
    if tail and tail[0].line_count > _MAX_TAIL_LINES:  # a single chunk of very short lines does not fit in the tail
        sample.add(tail[0])

    lines_by_number = dict(sample.lines())
    for chunk in tail:
        lines_by_number.update(_last_lines(chunk, _MAX_TAIL_LINES))
    return sorted(lines_by_number.items())


def _is_too_long(tail: Sequence[Chunk]) -> bool:
    size = sum(len(chunk.data) for chunk in tail)
    line_count = sum(chunk.line_count for chunk in tail)
    return size > _MAX_TAIL_BYTES or line_count > _MAX_TAIL_LINES


class _Passage(NamedTuple):
    """A line that looks like an error, with the lines around it. Passages sort by weight, and then by position."""

    weight: float
    line_number: int
    lines: list[NumberedLine]


class _SampleBeforeTail:
    """Collects the lines that are kept from the chunks before the tail."""

    def __init__(self, keywords: Sequence[bytes], weigh: Callable[[bytes], float]) -> None:
        self._keywords = keywords
        self._weigh = weigh
        self._passages: list[_Passage] = []  # a heap, whose first item is the next one to be dropped
        self._failed_steps: list[list[NumberedLine]] = []
        self._step_start: list[NumberedLine] = []  # the line that started the latest step, if there was one
        self._previous_chunk = Chunk(first_line_number=0, line_count=0, data=b"")

    def add(self, chunk: Chunk) -> None:
        self._keep_failed_step(chunk)
        self._keep_step_start(chunk)
        self._keep_passages(chunk)
        self._previous_chunk = chunk

    def lines(self) -> list[NumberedLine]:
        """Return the kept lines, in no particular order and with duplicates."""
        lines = []
        for passage in self._passages:
            lines += passage.lines
        for failed_step in self._failed_steps:
            lines += failed_step
        lines += self._step_start
        # The tail may hold only a few lines, if the chunk before it had so many short lines that it did not fit.
        lines += _last_lines(self._previous_chunk, _LINES_BEFORE_FAILURE)
        return lines

    def _keep_failed_step(self, chunk: Chunk) -> None:
        if len(self._failed_steps) >= _MAX_FAILED_STEPS:
            return
        marker = STEP_FAILURE_MARKER.search(chunk.data)
        if marker is None:
            return
        lines = _last_lines(self._previous_chunk, _LINES_BEFORE_FAILURE)
        lines += _last_lines(_up_to_end_of_line(chunk, marker.end()), _LINES_BEFORE_FAILURE)
        self._failed_steps.append(self._step_start + lines[-_LINES_BEFORE_FAILURE:])

    def _keep_step_start(self, chunk: Chunk) -> None:
        offset = max(chunk.data.rfind(marker) for marker in STEP_START_MARKERS)
        if offset >= 0:
            self._step_start = _last_lines(_up_to_end_of_line(chunk, offset), 1)

    def _keep_passages(self, chunk: Chunk) -> None:
        candidates = _lines_with_keywords(chunk, self._keywords)
        if not candidates:
            return
        lines = chunk.data.split(b"\n")
        for index in candidates:
            weight = self._weigh(shorten_line(lines[index]))
            is_full = len(self._passages) >= _MAX_PASSAGES
            if not weight or (is_full and weight < self._passages[0].weight):
                continue
            start = max(0, index - _PASSAGE_CONTEXT_LINES)
            context = _number_lines(lines[start : index + _PASSAGE_CONTEXT_LINES + 1], chunk.first_line_number + start)
            heapq.heappush(self._passages, _Passage(weight, chunk.first_line_number + index, context))
            if is_full:
                heapq.heappop(self._passages)


def _lines_with_keywords(chunk: Chunk, keywords: Sequence[bytes]) -> list[int]:
    """Return the indexes of a few lines of `chunk` that contain a keyword. Earlier keywords have priority.

    Lines that differ only in case and digits count as one, so that a flood of one message does not hide another.
    """
    normalized = chunk.data.translate(_TO_LOWER_CASE, delete=digits.encode())
    present_keywords = [keyword for keyword in keywords if keyword in normalized]
    if not present_keywords:
        return []
    normalized_lines = normalized.split(b"\n")
    distinct_lines = b"\n" + b"\n".join(dict.fromkeys(normalized_lines)) + b"\n"

    matching_lines = []
    for keyword in present_keywords:
        line_end = 0
        for _ in range(_MAX_CANDIDATES_PER_KEYWORD):
            offset = distinct_lines.find(keyword, line_end)
            if offset < 0:
                break
            line_start = distinct_lines.rindex(b"\n", 0, offset) + 1
            line_end = distinct_lines.index(b"\n", offset)
            line = distinct_lines[line_start:line_end]
            if line not in matching_lines:
                matching_lines.append(line)
    return [normalized_lines.index(line) for line in matching_lines[:_MAX_CANDIDATES_PER_CHUNK]]


def _up_to_end_of_line(chunk: Chunk, offset: int) -> Chunk:
    """Return the first part of `chunk`, up to the end of the line that contains the byte at `offset`."""
    end = chunk.data.find(b"\n", offset)
    if end < 0:
        return chunk
    return Chunk.of(chunk.first_line_number, chunk.data[:end])


def _last_lines(chunk: Chunk, count: int) -> list[NumberedLine]:
    if chunk.line_count == 0:
        return []
    lines = chunk.data.rsplit(b"\n", count)[-count:]
    return _number_lines(lines, chunk.first_line_number + chunk.line_count - len(lines))


def _number_lines(lines: Iterable[bytes], first_line_number: int) -> list[NumberedLine]:
    return list(enumerate(map(shorten_line, lines), first_line_number))
