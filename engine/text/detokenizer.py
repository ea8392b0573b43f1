"""Turns tokens into text one at a time, in whole characters."""

from collections.abc import Sequence

from engine.text.tokenizer import Tokenizer

_PARTIAL = "\N{REPLACEMENT CHARACTER}"  # how the bytes of an unfinished character decode
_CONTEXT = 8  # enough of a prompt's tokens to reach back to the start of a character


class Detokenizer:
    """A token's text depends on the tokens before it, so each is decoded in a short window that holds them."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        context = [token for token in prompt[-_CONTEXT:] if tokenizer.has_text(token)]
        while context and tokenizer.decode(context).startswith(_PARTIAL):
            del context[0]
        self._restart(context)

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        if not self._tokenizer.has_text(token):
            return ""
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        fresh = text.rstrip(_PARTIAL)[self._given :]
        self._given += len(fresh)
        if fresh and not text.endswith(_PARTIAL):
            self._restart(self._window[self._context :])
        return fresh

    def flush(self) -> str:
        """What is left at the end: a replacement character for bytes that never became one."""
        if len(self._window) == self._context:
            return ""
        return self._tokenizer.decode(self._window)[self._given :]

    def _restart(self, context: list[int]) -> None:
        self._window, self._context = context, len(context)
        self._given = len(self._tokenizer.decode(context))
