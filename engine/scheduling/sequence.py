"""A sequence as the scheduler sees it: tokens that are known, and how many of them are computed."""

import hashlib
from array import array
from collections.abc import Iterable


class TokenSequence:
    def __init__(self, prompt: Iterable[int], *, score_prompt: bool = False) -> None:
        self.tokens = array("i", prompt)
        self.pages = array("i")
        self.computed = 0  # leading tokens whose KV is in `pages`
        self.logits_from = 0 if score_prompt else len(self.tokens) - 1  # the first position whose logits are awaited
        self.cached: int | None = None  # tokens that the prefix cache gave at first admission
        self._keys: list[bytes] = []

    def page_key(self, index: int, block_size: int) -> bytes:
        """Names a full page by every token up to its end."""
        while len(self._keys) <= index:
            start, parent = len(self._keys) * block_size, self._keys[-1] if self._keys else b""
            self._keys.append(hashlib.sha256(parent + self.tokens[start : start + block_size].tobytes()).digest())
        return self._keys[index]
