"""A sequence as the scheduler sees it: tokens that are known, and how many of them are computed."""

import hashlib
from array import array
from collections.abc import Iterable


class TokenSequence:
    def __init__(self, prompt: Iterable[int], *, score_prompt: bool = False, salt: bytes = b"") -> None:
        """Only sequences that have the same `salt` share pages."""
        self.salt = salt
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.pages = array("i")
        self.computed = 0  # leading tokens whose KV is in `pages`
        self.logits_from = 0 if score_prompt else len(self.tokens) - 1  # the first position whose logits are awaited
        self.cached: int | None = None  # tokens that the prefix cache gave at first admission
        self.final_length = 2**31  # it ends there at the latest, so no draft goes beyond
        self.draft_room = 0  # drafts for which the step in hand has tokens and pages
        self.drafted = 0  # leading tokens whose KV a draft model has in `pages`
        self.admissions = 0
        self.awaits_remote_kv = False  # its prompt is for another node to compute, and has not all arrived
        self.behind: bytes | None = None  # the key of the last page that it needs and another was to fill
        self.times_passed = 0  # by later sequences, while it waited for pages
        self.paused = False  # it sits out steps, as long as there are other sequences to run
        self._keys: list[bytes] = []

    @property
    def decodes(self) -> bool:
        """Only its newest token is left to compute. A prompt's last does not count, however the prompt was cut."""
        return self.computed == len(self.tokens) - 1 >= self.prompt_length

    def page_key(self, index: int, block_size: int, lookahead: int) -> bytes:
        """Names a full page by every token up to its end, and `lookahead` more."""
        while len(self._keys) <= index:
            start, parent = len(self._keys) * block_size, self._keys[-1] if self._keys else self.salt
            own = self.tokens[start : start + block_size + lookahead]
            self._keys.append(hashlib.sha256(parent + own.tobytes()).digest())
        return self._keys[index]
