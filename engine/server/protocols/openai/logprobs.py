"""Logprobs, in the three shapes that the API has for them."""

from collections.abc import Sequence
from typing import Any

from engine.frontend.detokenizer import Detokenizer
from engine.frontend.outputs import Logprob, Logprobs
from engine.frontend.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # JSON has no infinity


def chat_logprobs(tokenizer: Tokenizer | None, tokens: Sequence[int], rows: Sequence[Logprobs], top: int) -> Any:
    def entry(token: int, row: Logprobs) -> dict[str, Any]:
        data = _spelling(tokenizer, token)
        return {"token": data.decode(errors="backslashreplace"), "logprob": _finite(row[token]), "bytes": list(data)}

    content = [
        entry(token, row) | {"top_logprobs": [entry(other, row) for other in _likeliest(row)[:top]]}
        for token, row in zip(tokens, rows, strict=True)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Of one choice, piece by piece. Offsets are into the choice's text."""

    def __init__(self, tokenizer: Tokenizer | None, context: Sequence[int], top: int, *, special: bool) -> None:
        self._tokenizer, self._top = tokenizer, top
        self._detokenizer = Detokenizer(tokenizer, context, special=special) if tokenizer else None
        self.offset = 0

    def of(self, tokens: Sequence[int], rows: Sequence[Logprobs | None]) -> dict[str, list[Any]]:
        pairs = list(zip(tokens, rows, strict=True))
        return {
            "tokens": [token_text(self._tokenizer, token) for token in tokens],
            "token_logprobs": [None if row is None else _finite(row[token]) for token, row in pairs],
            "top_logprobs": [None if row is None else self._alternatives(token, row) for token, row in pairs],
            "text_offset": [self._advance(token) for token in tokens],
        }

    def _alternatives(self, token: int, row: Logprobs) -> dict[str, float]:
        found: dict[str, float] = {}
        for other in *_likeliest(row)[: self._top], token:
            found.setdefault(token_text(self._tokenizer, other), _finite(row[other]))
        return found

    def _advance(self, token: int) -> int:
        start = self.offset
        self.offset += len(self._detokenizer.push(token)) if self._detokenizer else 0
        return start


def prompt_logprobs(tokenizer: Tokenizer | None, rows: Sequence[Logprobs | None]) -> list[Any]:
    """vLLM's."""

    def entry(token: int, found: Logprob) -> dict[str, Any]:
        return {"logprob": _finite(found), "rank": found.rank, "decoded_token": token_text(tokenizer, token)}

    return [row and {token: entry(token, found) for token, found in row.items()} for row in rows]


def token_text(tokenizer: Tokenizer | None, token: int) -> str:
    data = _spelling(tokenizer, token)
    try:
        return data.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _spelling(tokenizer: Tokenizer | None, token: int) -> bytes:
    return tokenizer.token_bytes(token, special=True) if tokenizer else b"token_id:%d" % token


def _likeliest(row: Logprobs) -> list[int]:
    return sorted(row, key=lambda token: row[token].rank)


def _finite(found: Logprob) -> float:
    return found.logprob if found.logprob > _IMPOSSIBLE else _IMPOSSIBLE
