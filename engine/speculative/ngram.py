"""Drafts by lookup: what followed the last time that the sequence ended as it does now."""

from array import array
from collections.abc import Mapping
from itertools import cycle, islice

from engine.program.step import Chunk
from engine.scheduling.sequence import TokenSequence


class NgramProposer:
    def __init__(self, lengths: range) -> None:
        self._lengths = lengths

    def propose(self, rooms: Mapping[TokenSequence, int]) -> dict[TokenSequence, list[int]]:
        return {sequence: continuation(sequence.tokens, self._lengths, room) for sequence, room in rooms.items()}

    def follow(self, chunks: Mapping[TokenSequence, Chunk], drafting: bool) -> None:
        """It keeps nothing."""

    def close(self) -> None:
        """It holds nothing."""


def continuation(tokens: "array[int]", lengths: range, count: int) -> list[int]:
    """After the latest earlier match of the longest ending that has one. What runs off the end repeats."""
    text, width = tokens.tobytes(), tokens.itemsize
    after, end = None, len(text) - width
    for length in lengths:  # a longer ending can match only where a shorter one does, or earlier
        ending = text[-length * width :]
        found = text.rfind(ending, 0, end)
        while found > 0 and found % width:  # it straddles tokens
            found = text.rfind(ending, 0, found + len(ending) - 1)
        if found < 0:
            break
        end = found + len(ending)
        after = end // width
    return [] if after is None else list(islice(cycle(tokens[after : after + count]), count))
