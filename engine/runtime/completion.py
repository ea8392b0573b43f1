"""One completion in progress: what it draws next, what it has made, and whether it is over."""

import hashlib
import math
import time
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.program.step import Bias, Draw
from engine.runtime.logprobs import logprobs_of
from engine.runtime.outputs import CompletionOutput, FinishReason, Logprobs
from engine.scheduling.sequence import TokenSequence
from engine.spec import SamplingParams
from engine.text.detokenizer import Detokenizer
from engine.text.guide import Guide
from engine.text.stops import StopFilter
from engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Request:
    """A checked prompt, with everything about its completions settled."""

    text: str | None
    prompt: list[int]
    params: SamplingParams
    seed: int
    max_tokens: int
    end_tokens: frozenset[int]
    guide: Guide | None  # at the start of the grammar
    source: tuple[str, int] | None = None  # on a decode node: the host and port of the node that computes the prompt


class Completion:
    def __init__(self, request: Request, index: int, tokenizer: Tokenizer | None, salt: bytes = b"") -> None:
        params = request.params
        self.request, self.index = request, index
        scores_prompt = params.prompt_logprobs is not None and index == 0
        self.sequence = TokenSequence(request.prompt, score_prompt=scores_prompt, salt=salt)
        self.prompt_logprobs: list[Logprobs | None] = [None]
        self.finish_reason: FinishReason | None = None
        self.arrival_time = self.first_token_time = self.last_token_time = time.perf_counter()
        self._stop_reason: str | int | None = None
        special = not params.skip_special_tokens
        self._detokenizer = Detokenizer(tokenizer, request.prompt, special=special) if tokenizer else None
        self._guide: Guide | None = None  # copied at the first draw: one that waits in the queue needs none
        self._stops = StopFilter(params.stop or ())
        self._bias = _bias(params.logit_bias or {})
        self._early_bias = _bias({**(params.logit_bias or {}), **dict.fromkeys(request.end_tokens, -math.inf)})
        # Made since the last `take`.
        self._tokens: list[int] = []
        self._text: list[str] = []
        self._logprobs: list[Logprobs] = []

    @property
    def has_news(self) -> bool:
        return bool(self._tokens)

    def draw(self, row: int) -> Draw:
        if self.request.guide and not self._guide:
            self._guide = self.request.guide.copy()
        return self._draw(row, self.sequence.tokens, self._guide)

    def draws_through(self, first: Draw, drafts: Sequence[int]) -> list[Draw]:
        """`first`, and after each draft the draw that would be due, as far as the drafts could be right."""
        draws, guide = [first], self._guide.copy() if self._guide and drafts else None
        for draft in drafts:
            last = draws[-1]
            if draft in self.request.end_tokens or (last.allowed and not last.allowed[draft // 8] >> draft % 8 & 1):
                break
            if guide:
                guide.advance(draft)
                if guide.is_over:
                    break
            draws[-1:] = last._replace(guess=draft), self._draw(last.row + 1, last.tokens + array("i", [draft]), guide)
        return draws

    def score_prompt(self, logits: NDArray[np.float32]) -> None:
        """Takes the logits that predict the next prompt token."""
        token = self.request.prompt[len(self.prompt_logprobs)]
        self.prompt_logprobs.append(logprobs_of(logits, token, self.request.params.prompt_logprobs or 0))

    def append(self, token: int, logits: NDArray[np.float32] | None) -> None:
        """`logits` are needed only if logprobs were asked for."""
        params = self.request.params
        self.sequence.tokens.append(token)
        self._tokens.append(token)
        self.last_token_time, made = time.perf_counter(), self._made()
        if made == 1:
            self.first_token_time = self.last_token_time
        if logits is not None:
            self._logprobs.append(logprobs_of(logits, token, params.logprobs or 0))
        if token in self.request.end_tokens:
            return self._finish("stop", token if token in (params.stop_token_ids or ()) else None)
        if self._detokenizer:
            self._text.append(self._stops.push(self._detokenizer.push(token), armed=made > params.min_tokens))
        if self._guide:
            self._guide.advance(token)
        if self._stops.matched:
            self._text.append(self._stops.matched * params.include_stop_str_in_output)
            self._finish("stop", self._stops.matched)
        elif self._guide and self._guide.is_over:
            self._finish("error" if self._guide.error else "stop", self._guide.error or None)
        elif made == self.request.max_tokens:
            self._finish("length", None)
        return None

    def take(self) -> CompletionOutput:
        """All that is new since the last call."""
        logprobs = None if self.request.params.logprobs is None else self._logprobs
        text, tokens = "".join(self._text), self._tokens
        self._tokens, self._text, self._logprobs = [], [], []
        return CompletionOutput(self.index, text, tokens, logprobs, self.finish_reason, self._stop_reason)

    def _draw(self, row: int, tokens: "array[int]", guide: Guide | None) -> Draw:
        request = self.request
        made = len(tokens) - len(request.prompt)
        bias = self._early_bias if made < request.params.min_tokens else self._bias
        uniform = _uniform(request.seed, self.index, made) if request.params.temperature else 0.0
        allowed = guide.allowed(request.end_tokens) if guide else None
        return Draw(row, request.params, tokens, len(request.prompt), bias, uniform, allowed)

    def _made(self) -> int:
        return len(self.sequence.tokens) - len(self.request.prompt)

    def _finish(self, reason: FinishReason, stop_reason: str | int | None) -> None:
        self.finish_reason, self._stop_reason, self._guide = reason, stop_reason, None
        if self._detokenizer and not self._stops.matched:
            self._text += self._stops.flush(), self._detokenizer.flush()


def _bias(values: Mapping[int, float]) -> Bias:
    return Bias(array("i", values), array("f", values.values()))


def _uniform(seed: int, index: int, position: int) -> float:
    """A function of the position, not a stream: how a sequence was scheduled cannot change what it draws."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, index, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53
