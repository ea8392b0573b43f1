"""Prompt lookup: drafts the tokens that followed the last time that the sequence ended in the same n-gram."""

from array import array
from collections.abc import Mapping
from itertools import cycle, islice

from engine.program.step import Chunk
from engine.scheduling.sequence import TokenSequence


class NgramProposer:
    def __init__(self, ngram_lengths: range) -> None:
        self._ngram_lengths = ngram_lengths

    def propose(self, max_drafts: Mapping[TokenSequence, int]) -> dict[TokenSequence, list[int]]:
        return {
            sequence: continuation(sequence.tokens, self._ngram_lengths, count)
            for sequence, count in max_drafts.items()
        }

    def update_from_step(self, chunks: Mapping[TokenSequence, Chunk], will_draft: bool) -> None:
        """This proposer has no state."""

    def close(self) -> None:
        """This proposer has no resources."""


def continuation(tokens: "array[int]", ngram_lengths: range, count: int) -> list[int]:
    """Returns the `count` tokens after the latest earlier occurrence of the longest suffix that has one.

    If fewer tokens follow that occurrence, they are repeated. The search runs on bytes, where it is fast.
    """
    data, token_bytes = tokens.tobytes(), tokens.itemsize
    continues_at = None
    search_end = len(data) - token_bytes  # so that the suffix does not match itself
    for length in ngram_lengths:
        suffix = data[-length * token_bytes :]
        found = data.rfind(suffix, 0, search_end)
        while found > 0 and found % token_bytes:  # the match does not start at a token boundary
            found = data.rfind(suffix, 0, found + len(suffix) - 1)
        if found < 0:
            break
        search_end = found + len(suffix)  # a longer suffix can only match here or earlier
        continues_at = search_end // token_bytes
    if continues_at is None:
        return []
    return list(islice(cycle(tokens[continues_at : continues_at + count]), count))
