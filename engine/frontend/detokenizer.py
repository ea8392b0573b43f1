"""Turns tokens into text one at a time, in whole characters."""

import codecs
from collections.abc import Sequence
from itertools import islice

from engine.frontend.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], *, special: bool = False) -> None:
        """`special` spells special tokens out."""
        self._tokenizer, self._special = tokenizer, special
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        ending = list(islice(filter(None, map(tokenizer.token_bytes, reversed(prompt))), 3))
        self._utf8.decode(b"".join(reversed(ending)))  # a prompt of token ids may end within a character
        self._opening = not ending

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        data = self._tokenizer.token_bytes(token, opening=self._opening, special=self._special)
        self._opening = self._opening and not self._tokenizer.token_bytes(token)
        return self._utf8.decode(data)

    def flush(self) -> str:
        """What is left at the end: a replacement character for bytes that never became one."""
        return self._utf8.decode(b"", final=True)


def decode(tokenizer: Tokenizer, tokens: Sequence[int], *, special: bool = False) -> str:
    detokenizer = Detokenizer(tokenizer, (), special=special)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()
