"""Writes logprobs in the API's three shapes: a chat's, a completion's, and vLLM's `prompt_logprobs`."""

from collections.abc import Sequence
from typing import Any

from engine.frontend.detokenizer import Detokenizer
from engine.frontend.outputs import Logprob, Logprobs
from engine.frontend.tokenizer import Tokenizer

# JSON has no infinity, so this stands for the logprob of an impossible token.
_LOWEST_LOGPROB = -9999.0


def chat_logprobs(
    tokenizer: Tokenizer | None, tokens: Sequence[int], positions: Sequence[Logprobs], num_top: int
) -> dict[str, Any]:
    """Returns the `logprobs` of a chat's choice. `positions` holds the logprobs at each of the tokens."""

    def entry(token: int, logprobs: Logprobs) -> dict[str, Any]:
        data = _token_bytes(tokenizer, token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": _finite(logprobs[token]), "bytes": list(data)}

    content = []
    for token, logprobs in zip(tokens, positions, strict=True):
        top_logprobs = [entry(top_token, logprobs) for top_token in _top_tokens(logprobs, num_top)]
        content.append({**entry(token, logprobs), "top_logprobs": top_logprobs})
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Writes the `logprobs` of one choice of /v1/completions, a few tokens at a time."""

    def __init__(
        self, tokenizer: Tokenizer | None, preceding_tokens: Sequence[int], num_top: int, *, skip_special_tokens: bool
    ) -> None:
        self.text_offset = 0  # where the next token begins in the choice's text
        self._tokenizer = tokenizer
        self._num_top = num_top
        self._detokenizer: Detokenizer | None = None
        if tokenizer:
            self._detokenizer = Detokenizer(tokenizer, preceding_tokens, skip_special_tokens=skip_special_tokens)

    def next_tokens(self, tokens: Sequence[int], positions: Sequence[Logprobs | None]) -> dict[str, list[Any]]:
        """Returns the `logprobs` object for the choice's next tokens. A prompt's first position is None."""
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprobs in zip(tokens, positions, strict=True):
            columns["tokens"].append(token_text(self._tokenizer, token))
            if logprobs is None:
                columns["token_logprobs"].append(None)
                columns["top_logprobs"].append(None)
            else:
                columns["token_logprobs"].append(_finite(logprobs[token]))
                columns["top_logprobs"].append(self._top_logprobs(token, logprobs))
            columns["text_offset"].append(self.text_offset)
            if self._detokenizer:
                self.text_offset += len(self._detokenizer.push(token))
        return columns

    def _top_logprobs(self, sampled_token: int, logprobs: Logprobs) -> dict[str, float]:
        """Returns the likeliest tokens and the sampled one, by text. Of two with one text, the likelier is kept."""
        logprob_of_text: dict[str, float] = {}
        for token in [*_top_tokens(logprobs, self._num_top), sampled_token]:
            logprob_of_text.setdefault(token_text(self._tokenizer, token), _finite(logprobs[token]))
        return logprob_of_text


def prompt_logprobs(tokenizer: Tokenizer | None, positions: Sequence[Logprobs | None]) -> list[dict[int, Any] | None]:
    """Returns vLLM's `prompt_logprobs` field."""

    def entry(token: int, logprob: Logprob) -> dict[str, Any]:
        return {"logprob": _finite(logprob), "rank": logprob.rank, "decoded_token": token_text(tokenizer, token)}

    entries: list[dict[int, Any] | None] = []
    for logprobs in positions:
        if logprobs is None:
            entries.append(None)
        else:
            entries.append({token: entry(token, logprob) for token, logprob in logprobs.items()})
    return entries


def token_text(tokenizer: Tokenizer | None, token: int) -> str:
    r"""Returns a token's text. A token that holds part of a character is written as OpenAI does, like `bytes:\xe4`."""
    data = _token_bytes(tokenizer, token)
    try:
        return data.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _token_bytes(tokenizer: Tokenizer | None, token: int) -> bytes:
    if tokenizer is None:
        return b"token_id:%d" % token
    return tokenizer.token_bytes(token, skip_special_tokens=False)


def _top_tokens(logprobs: Logprobs, count: int) -> list[int]:
    return sorted(logprobs, key=lambda token: logprobs[token].rank)[:count]


def _finite(logprob: Logprob) -> float:
    if logprob.logprob > _LOWEST_LOGPROB:  # this is false for NaN too
        return logprob.logprob
    return _LOWEST_LOGPROB
