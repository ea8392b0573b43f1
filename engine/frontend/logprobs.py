"""Computes logprobs from the model's own distribution, before any bias, penalty or temperature."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from engine.frontend.outputs import Logprob, Logprobs
from engine.frontend.tokenizer import Tokenizer


def compute_logprobs(logits: NDArray[np.float32], token: int, num_top: int) -> Logprobs:
    """Returns the logprob of `token`, followed by those of the `num_top` likeliest tokens. -1 returns every token's."""
    shifted = logits - logits.max()
    values = shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))
    if num_top < 0:
        return VocabularyLogprobs(values)

    rank = int(np.count_nonzero(values > values[token])) + 1
    logprobs = {token: Logprob(float(values[token]), rank)}
    num_top = min(num_top, len(values))
    if num_top == 0:
        return logprobs

    threshold = np.partition(values, -num_top)[-num_top]
    candidates = np.flatnonzero(values >= threshold)  # ties at the threshold can make these more than `num_top`
    top_tokens = candidates[np.argsort(-values[candidates], kind="stable")[:num_top]]
    top_values = values[top_tokens]
    top_ranks = np.searchsorted(-top_values, -top_values) + 1  # equally likely tokens share a rank
    for top_token, value, top_rank in zip(top_tokens.tolist(), top_values.tolist(), top_ranks.tolist(), strict=True):
        logprobs[top_token] = Logprob(value, top_rank)
    return logprobs


def logprob_of(logprobs: Logprobs, token: int) -> float:
    """Returns one token's logprob, without the cost of ranking a whole vocabulary."""
    if isinstance(logprobs, VocabularyLogprobs):
        return float(np.asarray(logprobs)[token])
    return logprobs[token].logprob


def with_decoded_tokens(logprobs: Logprobs, tokenizer: Tokenizer) -> Logprobs:
    """Returns the same logprobs, with the `decoded_token` of each filled in."""
    if isinstance(logprobs, VocabularyLogprobs):
        return VocabularyLogprobs(np.asarray(logprobs), tokenizer)
    return {token: replace(entry, decoded_token=_token_text(tokenizer, token)) for token, entry in logprobs.items()}


def _token_text(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.token_bytes(token, skip_special_tokens=False).decode(errors="replace")


class VocabularyLogprobs(Mapping[int, Logprob]):
    """The logprobs of every token. A Logprob is made on demand, so a token takes 4 bytes and not a dict's 100."""

    def __init__(self, values: NDArray[np.float32], tokenizer: Tokenizer | None = None) -> None:
        self._values = values
        self._tokenizer = tokenizer

    def __getitem__(self, token: int) -> Logprob:
        if not isinstance(token, Integral) or not 0 <= token < len(self):
            raise KeyError(token)
        decoded_token = _token_text(self._tokenizer, int(token)) if self._tokenizer else None
        return Logprob(float(self._values[token]), int(self._ranks[token]), decoded_token)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self._values)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> NDArray[np.float32]:
        """Lets `numpy.asarray` return the logprobs, indexed by token id."""
        return self._values.copy() if copy else self._values

    @cached_property
    def _ranks(self) -> NDArray[np.int32]:
        num_not_likelier = np.searchsorted(np.sort(self._values), self._values, side="right")
        return (len(self) - num_not_likelier + 1).astype(np.int32)
