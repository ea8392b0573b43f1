"""One completion in progress: what it draws next, what it has made, and whether it is over."""

import hashlib
import math
import time
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.config import SamplingParams
from engine.frontend.detokenizer import Detokenizer
from engine.frontend.grammar_matcher import GrammarMatcher
from engine.frontend.logprobs import logprobs_of
from engine.frontend.outputs import CompletionOutput, FinishReason, Logprobs
from engine.frontend.stop_strings import StopFilter
from engine.frontend.tokenizer import Tokenizer
from engine.program.step import LogitBias, SampleRequest
from engine.scheduling.sequence import TokenSequence


@dataclass(frozen=True)
class EngineRequest:
    """A checked prompt, with everything about its completions settled."""

    text: str | None
    prompt: list[int]
    params: SamplingParams
    seed: int
    max_tokens: int
    end_tokens: frozenset[int]
    matcher: GrammarMatcher | None  # at the start of the grammar
    # On a decode node: the host and port of the node that computes the prompt.
    prefill_address: tuple[str, int] | None = None


class CompletionState:
    def __init__(self, request: EngineRequest, index: int, tokenizer: Tokenizer | None, salt: bytes = b"") -> None:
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
        self._matcher: GrammarMatcher | None = None  # copied at the first draw: one that waits in the queue needs none
        self._stops = StopFilter(params.stop or ())
        self._bias = _bias(params.logit_bias or {})
        self._early_bias = _bias({**(params.logit_bias or {}), **dict.fromkeys(request.end_tokens, -math.inf)})
        # Made since the last `take_output`.
        self._tokens: list[int] = []
        self._text: list[str] = []
        self._logprobs: list[Logprobs] = []

    @property
    def has_new_output(self) -> bool:
        return bool(self._tokens)

    def sample_request(self, row: int) -> SampleRequest:
        if self.request.matcher and not self._matcher:
            self._matcher = self.request.matcher.copy()
        return self._sample_request(row, self.sequence.tokens, self._matcher)

    def sample_requests_for_drafts(self, first: SampleRequest, drafts: Sequence[int]) -> list[SampleRequest]:
        """`first`, and after each draft the draw that would be due, as far as the drafts could be right."""
        sample_requests, matcher = [first], self._matcher.copy() if self._matcher and drafts else None
        for draft in drafts:
            last = sample_requests[-1]
            if draft in self.request.end_tokens or (last.allowed and not last.allowed[draft // 8] >> draft % 8 & 1):
                break
            if matcher:
                matcher.advance(draft)
                if matcher.is_over:
                    break
            sample_requests[-1:] = (
                last._replace(draft_token=draft),
                self._sample_request(last.row + 1, last.tokens + array("i", [draft]), matcher),
            )
        return sample_requests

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
        if self._matcher:
            self._matcher.advance(token)
        if self._stops.matched:
            self._text.append(self._stops.matched * params.include_stop_str_in_output)
            self._finish("stop", self._stops.matched)
        elif self._matcher and self._matcher.is_over:
            self._finish("error" if self._matcher.error else "stop", self._matcher.error or None)
        elif made == self.request.max_tokens:
            self._finish("length", None)
        return None

    def take_output(self) -> CompletionOutput:
        """All that is new since the last call."""
        logprobs = None if self.request.params.logprobs is None else self._logprobs
        text, tokens = "".join(self._text), self._tokens
        self._tokens, self._text, self._logprobs = [], [], []
        return CompletionOutput(self.index, text, tokens, logprobs, self.finish_reason, self._stop_reason)

    def _sample_request(self, row: int, tokens: "array[int]", matcher: GrammarMatcher | None) -> SampleRequest:
        request = self.request
        made = len(tokens) - len(request.prompt)
        bias = self._early_bias if made < request.params.min_tokens else self._bias
        uniform = _uniform(request.seed, self.index, made) if request.params.temperature else 0.0
        allowed = matcher.allowed(request.end_tokens) if matcher else None
        return SampleRequest(row, request.params, tokens, len(request.prompt), bias, uniform, allowed)

    def _made(self) -> int:
        return len(self.sequence.tokens) - len(self.request.prompt)

    def _finish(self, reason: FinishReason, stop_reason: str | int | None) -> None:
        self.finish_reason, self._stop_reason, self._matcher = reason, stop_reason, None
        if self._detokenizer and not self._stops.matched:
            self._text += self._stops.flush(), self._detokenizer.flush()


def _bias(values: Mapping[int, float]) -> LogitBias:
    return LogitBias(array("i", values), array("f", values.values()))


def _uniform(seed: int, index: int, position: int) -> float:
    """A function of the position, not a stream: how a sequence was scheduled cannot change what it draws."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, index, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53
