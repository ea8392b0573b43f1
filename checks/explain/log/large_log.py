"""Chooses the lines of a large log that are worth reading. Its loops over bytes are all in C."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from string import ascii_lowercase, ascii_uppercase, digits

from checks.explain.log.ci_systems import FAILURE_MARK, STEP_MARKS
from checks.explain.log.stream import Block, shortened

Numbered = tuple[int, bytes]

_TAIL_BYTES, _TAIL_LINES = 3 << 19, 20_000
_LEAD_LINES = 3000  # before each of the first steps that fail
_LEADS = 3
_PASSAGES, _BEFORE, _AFTER = 60, 19, 19
_TRIES_A_STEM, _TRIES_A_BLOCK = 4, 16
_LOWER = bytes.maketrans(ascii_uppercase.encode(), ascii_lowercase.encode())


def sift(blocks: Iterable[Block], stems: Sequence[bytes], weigh: Callable[[bytes], float]) -> list[Numbered]:
    earlier, tail = _Earlier(stems, weigh), deque[Block]()
    for block in blocks:
        tail.append(block)
        while tail[0] is not block and (
            sum(len(each.data) for each in tail) > _TAIL_BYTES or sum(each.lines for each in tail) > _TAIL_LINES
        ):
            earlier.take(tail.popleft())
    if tail and tail[0].lines > _TAIL_LINES:
        earlier.take(tail[0])
    kept = dict(earlier.lines()) | {number: line for block in tail for number, line in _last(block, _TAIL_LINES)}
    return sorted(kept.items())


class _Earlier:
    """What is kept of the blocks before the tail."""

    def __init__(self, stems: Sequence[bytes], weigh: Callable[[bytes], float]) -> None:
        self._stems, self._weigh = stems, weigh
        self._passages: list[tuple[float, int, list[Numbered]]] = []  # a heap, the lightest and earliest on top
        self._leads: list[list[Numbered]] = []
        self._step: list[Numbered] = []  # the line at which the current step began
        self._previous = Block(0, 0, b"")

    def take(self, block: Block) -> None:
        if len(self._leads) < _LEADS and (mark := FAILURE_MARK.search(block.data)):
            end = block.data.find(b"\n", mark.end())
            lead = _last(_until(block, end if end >= 0 else len(block.data)), _LEAD_LINES)
            self._leads.append(self._step + (_last(self._previous, _LEAD_LINES) + lead)[-_LEAD_LINES:])
        if (start := max(map(block.data.rfind, STEP_MARKS))) >= 0:
            end = block.data.find(b"\n", start)
            self._step = _last(_until(block, end if end >= 0 else len(block.data)), 1)
        lines: list[bytes] = []
        for at in self._suspects(block):
            lines = lines or block.data.split(b"\n")
            weight = self._weigh(shortened(lines[at]))
            if weight and (len(self._passages) < _PASSAGES or weight >= self._passages[0][0]):
                span = range(max(0, at - _BEFORE), min(len(lines), at + _AFTER + 1))
                passage = [(block.first + each, shortened(lines[each])) for each in span]
                push = heapq.heappush if len(self._passages) < _PASSAGES else heapq.heappushpop
                push(self._passages, (weight, block.first + at, passage))
        self._previous = block

    def lines(self) -> Iterator[Numbered]:
        for lines in (*(passage for *_, passage in self._passages), *self._leads, self._step):
            yield from lines
        # After a block of very short lines, the tail may be a sliver.
        yield from _last(self._previous, _LEAD_LINES)

    def _suspects(self, block: Block) -> list[int]:
        """Lines that differ only in digits count once, so that a flood of one message hides no other."""
        folded = block.data.translate(_LOWER, digits.encode())
        if not (stems := [stem for stem in self._stems if stem in folded]):
            return []
        shapes = folded.split(b"\n")
        distinct = b"\n".join([b"", *dict.fromkeys(shapes), b""])
        found: dict[bytes, None] = {}
        for stem in stems:
            end = 0
            for _ in range(_TRIES_A_STEM):
                if (at := distinct.find(stem, end)) < 0:
                    break
                end = distinct.index(b"\n", at)
                found[distinct[distinct.rindex(b"\n", 0, at) + 1 : end]] = None
        return [shapes.index(shape) for shape in list(found)[:_TRIES_A_BLOCK]]


def _until(block: Block, end: int) -> Block:
    return Block(block.first, block.data.count(b"\n", 0, end) + 1, block.data[:end])


def _last(block: Block, count: int) -> list[Numbered]:
    lines = block.data.rsplit(b"\n", count)[-count:] if block.lines else []
    return list(enumerate(map(shortened, lines), block.first + block.lines - len(lines)))
