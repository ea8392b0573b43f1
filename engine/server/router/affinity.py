"""Guesses which prompts a replica has cached, from the text that it was sent."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, takewhile

import msgspec

from engine.server.http.errors import ApiError
from engine.server.protocols.openai.parsing import read_json

_BLOCK_BYTES = 64  # about a page of tokens
_MAX_BLOCKS = 2048  # of one prompt
_REMEMBERED_BLOCKS = 1 << 16  # for each replica


def prefix_keys(body: bytes) -> list[int]:
    """A key for each block of the prompt, which stands for all the text up to its end."""
    try:
        fields = read_json(body)
        # Templates put the tools first. Keys are sorted, as a client's order of them does not reach the prompt.
        text = msgspec.json.encode([fields.get(name) for name in ("tools", "messages", "prompt")], order="sorted")
    except (ApiError, RecursionError):
        return []  # a replica will say what is wrong with it
    ends = range(_BLOCK_BYTES, min(len(text), _BLOCK_BYTES * _MAX_BLOCKS) + 1, _BLOCK_BYTES)
    return list(accumulate(ends, lambda key, end: hash((key, text[end - _BLOCK_BYTES : end])), initial=0))[1:]


class Prefixes:
    def __init__(self) -> None:
        self._keys: OrderedDict[int, None] = OrderedDict()  # longest unused first

    def shared(self, keys: Sequence[int]) -> int:
        return len(list(takewhile(self._keys.__contains__, keys)))

    def remember(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # so that a prefix outlives its continuations
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > _REMEMBERED_BLOCKS:
            self._keys.popitem(last=False)
