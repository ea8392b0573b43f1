"""The request that the engine core takes, and the state of each of its completions while the core works on it."""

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
from engine.frontend.grammar import Grammar
from engine.frontend.grammar_matcher import GrammarMatcher, mask_allows
from engine.frontend.logprobs import compute_logprobs
from engine.frontend.outputs import CompletionOutput, FinishReason, Logprobs, PromptInfo
from engine.frontend.stop_strings import StopFilter
from engine.frontend.tokenizer import Tokenizer
from engine.program.step import LogitBias, SampleRequest
from engine.scheduling.sequence import TokenSequence


@dataclass(frozen=True, kw_only=True)
class EngineRequest:
    """One checked prompt and its settings. Every API turns its input into this type, which is all the core takes.

    It is plain data, so the API server can send it to the engine core's process.
    """

    prompt: list[int]
    prompt_text: str | None  # None if the prompt was given as token ids; the engine core does not read it
    params: SamplingParams  # its `structured_outputs` is None, because that has become `grammar`
    seed: int  # `params.seed`, or a random one
    max_tokens: int  # `params.max_tokens`, cut to what the context has left
    end_tokens: frozenset[int]  # `params.stop_token_ids`, and the model's EOS tokens unless `params.ignore_eos`
    grammar: Grammar | None = None
    prefill_address: tuple[str, int] | None = None  # on a decode node, the host and KV port of the prefill node


class CompletionState:
    """One of a request's `n` completions. It describes its next sample, detokenises it, and checks for a stop."""

    def __init__(
        self,
        request: EngineRequest,
        index: int,
        tokenizer: Tokenizer | None,
        initial_matcher: GrammarMatcher | None,
        salt: bytes,
    ) -> None:
        """`initial_matcher` is at the start of the request's grammar. The request's completions all share it."""
        params = request.params
        self.request = request
        self.index = index
        self.initial_matcher = initial_matcher
        # Only the first completion computes the prompt's logprobs. The prompt's first token has none.
        score_prompt = params.prompt_logprobs is not None and index == 0
        self.sequence = TokenSequence(request.prompt, score_prompt=score_prompt, salt=salt)
        self.prompt_logprobs: list[Logprobs | None] = [None]
        self.finish_reason: FinishReason | None = None
        self.arrival_time = time.perf_counter()
        self.first_token_time = self.arrival_time
        self.last_token_time = self.arrival_time

        self._stop_reason: str | int | None = None
        self._stop_filter = StopFilter(params.stop or ())
        self._detokenizer: Detokenizer | None = None
        if tokenizer:
            self._detokenizer = Detokenizer(tokenizer, request.prompt, skip_special_tokens=params.skip_special_tokens)
        # This is copied from `initial_matcher` for the first sample, so a completion in the queue holds no copy.
        self._matcher: GrammarMatcher | None = None

        logit_bias = params.logit_bias or {}
        end_tokens_forbidden = dict.fromkeys(request.end_tokens, -math.inf)
        self._bias = _to_logit_bias(logit_bias)
        self._bias_before_min_tokens = _to_logit_bias({**logit_bias, **end_tokens_forbidden})

        # These hold what has been generated since the last call of `take_output`.
        self._new_tokens: list[int] = []
        self._new_text: list[str] = []
        self._new_logprobs: list[Logprobs] = []

    @property
    def has_new_output(self) -> bool:
        return bool(self._new_tokens)

    def sample_request(self, row: int) -> SampleRequest:
        """Returns the instructions for sampling this completion's next token from a row of the step's logits."""
        if self.initial_matcher and not self._matcher:
            self._matcher = self.initial_matcher.copy()
        return self._sample_request(row, self.sequence.tokens, self._matcher)

    def sample_requests_for_drafts(self, first: SampleRequest, drafts: Sequence[int]) -> list[SampleRequest]:
        """Returns `first`, followed by the sample request that would come after each draft token if it were accepted.

        The list ends at a draft that the grammar forbids, or after which the completion would be over.
        """
        sample_requests = [first]
        matcher = None
        if self._matcher and drafts:
            matcher = self._matcher.copy()
        for draft in drafts:
            previous = sample_requests[-1]
            if draft in self.request.end_tokens:
                break
            if previous.allowed and not mask_allows(previous.allowed, draft):
                break
            if matcher:
                matcher.advance(draft)
                if matcher.is_over:
                    break
            sample_requests[-1] = previous._replace(draft_token=draft)
            tokens_with_draft = previous.tokens + array("i", [draft])
            sample_requests.append(self._sample_request(previous.row + 1, tokens_with_draft, matcher))
        return sample_requests

    def score_prompt(self, logits: NDArray[np.float32]) -> None:
        """Records the logprobs of the next prompt token, given the logits that predict it."""
        token = self.request.prompt[len(self.prompt_logprobs)]
        self.prompt_logprobs.append(compute_logprobs(logits, token, self.request.params.prompt_logprobs or 0))

    def append(self, token: int, logits: NDArray[np.float32] | None) -> None:
        """Adds a sampled token, and finishes the completion if it ends here. `logits` are needed only for logprobs."""
        request = self.request
        params = request.params
        self.sequence.tokens.append(token)
        self._new_tokens.append(token)
        num_output_tokens = len(self.sequence.tokens) - len(request.prompt)
        self.last_token_time = time.perf_counter()
        if num_output_tokens == 1:
            self.first_token_time = self.last_token_time
        if logits is not None:
            self._new_logprobs.append(compute_logprobs(logits, token, params.logprobs or 0))

        if token in request.end_tokens:  # an end token adds no text
            is_stop_token = token in (params.stop_token_ids or ())
            self._finish("stop", token if is_stop_token else None)
            return

        if self._detokenizer:
            text = self._detokenizer.push(token)
            self._new_text.append(self._stop_filter.push(text, may_stop=num_output_tokens > params.min_tokens))
        if self._matcher:
            self._matcher.advance(token)

        stop_string = self._stop_filter.matched
        if stop_string:
            if params.include_stop_str_in_output:
                self._new_text.append(stop_string)
            self._finish("stop", stop_string)
        elif self._matcher and self._matcher.is_over:
            if self._matcher.error:
                self._finish("error", self._matcher.error)
            else:
                self._finish("stop", None)
        elif num_output_tokens == request.max_tokens:
            self._finish("length", None)

    def take_output(self) -> CompletionOutput:
        """Returns all that has been generated since the last call."""
        logprobs = None if self.request.params.logprobs is None else self._new_logprobs
        text = "".join(self._new_text)
        output = CompletionOutput(self.index, text, self._new_tokens, logprobs, self.finish_reason, self._stop_reason)
        self._new_tokens = []
        self._new_text = []
        self._new_logprobs = []
        return output

    def prompt_info(self) -> PromptInfo:
        """Returns what computing the prompt has shown. Ask the request's first completion, once it has a token."""
        logprobs = None if self.request.params.prompt_logprobs is None else self.prompt_logprobs
        return PromptInfo(self.sequence.num_cached_tokens or 0, logprobs)

    def _sample_request(self, row: int, tokens: "array[int]", matcher: GrammarMatcher | None) -> SampleRequest:
        request = self.request
        params = request.params
        num_prompt_tokens = len(request.prompt)
        num_output_tokens = len(tokens) - num_prompt_tokens
        bias = self._bias
        if num_output_tokens < params.min_tokens:
            bias = self._bias_before_min_tokens
        uniform = 0.0
        if params.temperature:
            uniform = _uniform(request.seed, self.index, num_output_tokens)
        allowed = None
        if matcher:
            allowed = matcher.allowed(request.end_tokens)
        return SampleRequest(row, params, tokens, num_prompt_tokens, bias, uniform, allowed)

    def _finish(self, finish_reason: FinishReason, stop_reason: str | int | None) -> None:
        self.finish_reason = finish_reason
        self._stop_reason = stop_reason
        self._matcher = None
        if self._detokenizer and not self._stop_filter.matched:  # release the text that was being held back
            self._new_text.append(self._stop_filter.flush())
            self._new_text.append(self._detokenizer.flush())


def _to_logit_bias(bias_of_token: Mapping[int, float]) -> LogitBias:
    return LogitBias(array("i", bias_of_token.keys()), array("f", bias_of_token.values()))


def _uniform(seed: int, index: int, position: int) -> float:
    """Returns the random number in [0, 1) with which completion `index` samples its output token at `position`.

    The number is a hash and not the next value of a generator, so scheduling cannot change what a sequence samples.
    """
    digest = hashlib.blake2b(b"%d %d %d" % (seed, index, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53  # a float holds 53 of the 64 bits
