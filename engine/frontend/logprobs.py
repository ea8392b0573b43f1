"""Logprobs of the model's own distribution, before any bias, penalty or temperature."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from engine.frontend.outputs import Logprob, Logprobs


def logprobs_of(logits: NDArray[np.float32], token: int, count: int) -> Logprobs:
    """`token` first, then the `count` likeliest in order. With -1, every token."""
    shifted = logits - logits.max()
    values = shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))
    if count < 0:
        return VocabularyLogprobs(values)
    found = {token: Logprob(float(values[token]), int(np.count_nonzero(values > values[token])) + 1)}
    if count := min(count, len(values)):
        top = np.flatnonzero(values >= np.partition(values, -count)[-count])
        top = top[np.argsort(-values[top], kind="stable")[:count]]
        ranks = np.searchsorted(-values[top], -values[top]) + 1
        found |= zip(top.tolist(), map(Logprob, values[top].tolist(), ranks.tolist()), strict=True)
    return found


class VocabularyLogprobs(Mapping[int, Logprob]):
    """Every token's Logprob, made when it is asked for: 4 bytes a token, where a dict would take over 100."""

    def __init__(self, values: NDArray[np.float32]) -> None:
        self._values = values

    def __getitem__(self, token: int) -> Logprob:
        if not isinstance(token, Integral) or not 0 <= token < len(self):
            raise KeyError(token)
        return Logprob(float(self._values[token]), int(self._ranks[token]))

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self._values)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> NDArray[np.float32]:
        """`numpy.asarray` gives the logprobs by token id."""
        return self._values.copy() if copy else self._values

    @cached_property
    def _ranks(self) -> NDArray[np.int32]:
        return (len(self) + 1 - np.searchsorted(np.sort(self._values), self._values, side="right")).astype(np.int32)
