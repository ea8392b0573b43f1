"""The incremental detokeniser, which turns tokens into text one at a time and never splits a character."""

import codecs
from collections.abc import Sequence

from engine.frontend.tokenizer import Tokenizer

# An unfinished UTF-8 character has at most three bytes, so it lies within the last three tokens that have any text.
_MAX_TOKENS_IN_UNFINISHED_CHARACTER = 3


class Detokenizer:
    """Produces the text that follows `prompt`."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special_tokens: bool = True) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # A prompt of token ids may end within a character, which the first output token then completes.
        prompt_tail = _last_bytes(tokenizer, prompt)
        self._utf8_decoder.decode(prompt_tail)
        self._at_start_of_text = not prompt_tail

    def push(self, token: int) -> str:
        """Returns the characters that this token completes."""
        data = self._tokenizer.token_bytes(
            token, at_start_of_text=self._at_start_of_text, skip_special_tokens=self._skip_special_tokens
        )
        if self._at_start_of_text and self._tokenizer.token_bytes(token):
            self._at_start_of_text = False
        return self._utf8_decoder.decode(data)

    def flush(self) -> str:
        """Returns a replacement character if the tokens have ended within a character, and otherwise nothing."""
        return self._utf8_decoder.decode(b"", final=True)


def decode(tokenizer: Tokenizer, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str:
    """Returns the text of a whole list of tokens."""
    detokenizer = Detokenizer(tokenizer, (), skip_special_tokens=skip_special_tokens)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


def _last_bytes(tokenizer: Tokenizer, tokens: Sequence[int]) -> bytes:
    """Returns enough of the end of the tokens' text to hold an unfinished character."""
    pieces: list[bytes] = []
    for token in reversed(tokens):
        data = tokenizer.token_bytes(token)
        if data:
            pieces.insert(0, data)
        if len(pieces) == _MAX_TOKENS_IN_UNFINISHED_CHARACTER:
            break
    return b"".join(pieces)
