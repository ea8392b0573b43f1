"""Cache-aware routing: guesses which prompts a replica has in its prefix cache, from the text that it was sent."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

import msgspec

from engine.server.http.errors import ApiError
from engine.server.protocols.openai.parsing import parse_json_object

# The fields of every API that decide a prompt's pages in the prefix cache, in the order in which they take effect.
_PROMPT_FIELDS = ("cache_salt", "tools", "system", "instructions", "messages", "input", "prompt")
_BLOCK_BYTES = 64  # about the text of one KV page
_MAX_BLOCKS_PER_PROMPT = 2048
_MAX_BLOCKS_PER_REPLICA = 1 << 16


def body_fields(body: bytes) -> dict[str, object]:
    """Returns the fields of a request's body, or none if it is not valid. The replica will tell the client why."""
    try:
        return parse_json_object(body)
    except ApiError:
        return {}


def prefix_keys(fields: Mapping[str, object]) -> list[int]:
    """Returns a key for each full block of a request's prompt. A key hashes all the text up to its block's end."""
    try:
        # Object keys are sorted, as their order does not reach the prompt.
        text = msgspec.json.encode([fields.get(name) for name in _PROMPT_FIELDS], order="sorted")
    except RecursionError:
        return []

    keys = []
    key = 0
    for block in range(min(len(text) // _BLOCK_BYTES, _MAX_BLOCKS_PER_PROMPT)):
        start = block * _BLOCK_BYTES
        key = hash((key, text[start : start + _BLOCK_BYTES]))
        keys.append(key)
    return keys


class PrefixIndex:
    """The prefix keys of the prompts that one replica has been sent lately."""

    def __init__(self) -> None:
        self._keys: OrderedDict[int, None] = OrderedDict()  # the least recently used comes first

    def count_matching_blocks(self, keys: Sequence[int]) -> int:
        """Returns how many of a prompt's leading blocks the replica has been sent."""
        for count, key in enumerate(keys):
            if key not in self._keys:
                return count
        return len(keys)

    def add(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # the first block is touched last, so that a prefix outlives its continuations
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > _MAX_BLOCKS_PER_REPLICA:
            self._keys.popitem(last=False)
