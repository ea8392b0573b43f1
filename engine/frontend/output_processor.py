"""The request that the engine core takes, and the state of each of its completions while the core works on it."""

import copy
import hashlib
import math
import time
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.config import SamplingParams
from engine.config.lora import LoRARequest
from engine.config.vision import PromptImage
from engine.frontend.bad_words import TokenizedWords, index_bad_words
from engine.frontend.detokenizer import Detokenizer
from engine.frontend.grammar import Grammar
from engine.frontend.grammar_matcher import GrammarMatcher, mask_allows, mask_of_one_token
from engine.frontend.logprobs import compute_logprobs, logprob_of
from engine.frontend.outputs import CompletionOutput, CompletionStats, FinishReason, Logprobs, PromptInfo
from engine.frontend.reasoning import ReasoningConfig, ReasoningTracker
from engine.frontend.stop_strings import StopFilter
from engine.frontend.tokenizer import Tokenizer
from engine.program.step import NO_ADAPTER, NO_SECOND_SEGMENT, LogitBias, SampleRequest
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
    bad_words: TokenizedWords = ()  # the tokens of `params.bad_words`
    reasoning: ReasoningConfig | None = None  # only for a chat reply that may begin with reasoning content
    priority: int = 0  # a lower number is more urgent
    cache_salt: str | None = None  # only requests with the same salt share the prefix cache
    prefill_address: tuple[str, int] | None = None  # on a decode node, the host and KV port of the prefill node
    lora: LoRARequest | None = None
    images: tuple[PromptImage, ...] = ()
    second_segment: int = NO_SECOND_SEGMENT  # where the document begins in a reranker's prompt


class CompletionState:
    """One of a request's `n` completions. It describes its next sample, detokenises it, and checks for a stop."""

    def __init__(
        self,
        request: EngineRequest,
        index: int,
        tokenizer: Tokenizer | None,
        initial_matcher: GrammarMatcher | None,
        salt: bytes,
        adapter: int = NO_ADAPTER,
    ) -> None:
        """`initial_matcher` is at the start of the request's grammar. The request's completions all share it.

        `adapter` is the id under which the backend has loaded the request's LoRA adapter.
        """
        params = request.params
        self.request = request
        self.index = index
        self.initial_matcher = initial_matcher
        # Only the first completion computes the prompt's logprobs. The prompt's first token has none.
        score_prompt = params.prompt_logprobs is not None and index == 0
        self.sequence = TokenSequence(
            request.prompt,
            score_prompt=score_prompt,
            salt=salt,
            cache_namespace=_cache_namespace(request),
            priority=request.priority,
            adapter=adapter,
            second_segment=request.second_segment,
            image_digests={image.tile_positions[0]: image.digest for image in request.images},
        )
        self.prompt_logprobs: list[Logprobs | None] = [None]
        self.finish_reason: FinishReason | None = None
        self.arrival_time = time.perf_counter()
        self.first_token_time = self.arrival_time
        self.last_token_time = self.arrival_time

        self._vector = b""
        self._stop_reason: str | int | None = None
        self._stop_filter = StopFilter(params.stop or ())
        self._cumulative_logprob = 0.0
        self._reasoning = ReasoningTracker(request.reasoning) if request.reasoning else None
        self._bad_words = index_bad_words(request.bad_words) if request.bad_words else None
        self._tokenizer = tokenizer
        self._detokenizer: Detokenizer | None = None
        if tokenizer:
            self._detokenizer = Detokenizer(tokenizer, request.prompt, skip_special_tokens=params.skip_special_tokens)
        # This is copied from `initial_matcher` for the first sample, so a completion in the queue holds no copy.
        self._matcher: GrammarMatcher | None = None
        self._fallback = initial_matcher.fallback if initial_matcher else None  # None once the answer has begun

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
        return bool(self._new_tokens or self._vector)

    @property
    def needs_last_token_to_sample(self) -> bool:
        """Whether `sample_request` depends on the latest token, other than through the grammar and the penalties."""
        reasoning = self.request.reasoning
        has_thinking_budget = reasoning is not None and reasoning.token_budget is not None
        return has_thinking_budget or self._bad_words is not None or self._fallback is not None

    @property
    def samples_freely(self) -> bool:
        """Whether the next token is sampled without the grammar's mask, to see how the model would begin its answer."""
        return self._fallback is not None and not (self._reasoning and self._reasoning.is_reasoning)

    def sample_request(self, row: int) -> SampleRequest:
        """Returns the instructions for sampling this completion's next token from a row of the step's logits."""
        if self.initial_matcher and not self._matcher:
            self._matcher = self.initial_matcher.copy()
        matcher = None if self.samples_freely else self._matcher
        return self._sample_request(row, self.sequence.tokens, matcher, self._reasoning)

    def fall_back_if_forbidden(self, token: int, row: int) -> SampleRequest | None:
        """Checks a token that was sampled freely. If the grammar forbids it, the fallback grammar takes over.

        Returns the request for the token that is to take its place, or None if the token stands.
        """
        assert self._matcher and self._fallback, "only a completion with a fallback grammar samples freely"
        if mask_allows(self._matcher.allowed(self.request.end_tokens), token):
            return None
        self._matcher = self._fallback.copy()
        self._fallback = None
        # The first random number has led to a forbidden token, so it would skew a second sample.
        uniform = _uniform(self.request.seed, self.index, position=-1)
        return self.sample_request(row)._replace(uniform=uniform)

    def sample_requests_for_drafts(self, first: SampleRequest, drafts: Sequence[int]) -> list[SampleRequest]:
        """Returns `first`, followed by the sample request that would come after each draft token if it were accepted.

        The list ends at a draft that the grammar forbids, or after which the completion would be over.
        """
        sample_requests = [first]
        matcher = None
        if self._matcher and drafts:
            matcher = self._matcher.copy()
        reasoning = copy.copy(self._reasoning) if drafts else None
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
            if reasoning and self._tokenizer:
                reasoning.push(draft, self._tokenizer.token_bytes(draft).decode(errors="replace"))
            sample_requests[-1] = previous._replace(draft_token=draft)
            tokens_with_draft = previous.tokens + array("i", [draft])
            sample_requests.append(self._sample_request(previous.row + 1, tokens_with_draft, matcher, reasoning))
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
            self._cumulative_logprob += logprob_of(self._new_logprobs[-1], token)

        if token in request.end_tokens:  # an end token adds no text
            is_stop_token = token in (params.stop_token_ids or ())
            self._finish("stop", token if is_stop_token else None)
            return

        if self._detokenizer:
            text = self._detokenizer.push(token)
            if self._reasoning:  # a stop string counts only in the answer
                before_answer, text = self._reasoning.push(token, text)
                self._new_text.append(before_answer)
            if text.strip():
                self._fallback = None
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

    def finish_with_vector(self, vector: NDArray[np.float32]) -> None:
        """Ends a pooling model's completion, which has no tokens. `prompt_info` returns the vector."""
        self._vector = vector.tobytes()
        self.first_token_time = self.last_token_time = time.perf_counter()
        self.finish_reason = "stop"

    def take_output(self) -> CompletionOutput:
        """Returns all that has been generated since the last call."""
        has_logprobs = self.request.params.logprobs is not None
        output = CompletionOutput(
            index=self.index,
            text="".join(self._new_text),
            token_ids=self._new_tokens,
            logprobs=self._new_logprobs if has_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            cumulative_logprob=self._cumulative_logprob if has_logprobs else None,
        )
        self._new_tokens = []
        self._new_text = []
        self._new_logprobs = []
        return output

    def prompt_info(self) -> PromptInfo:
        """Returns what computing the prompt has shown. Ask the request's first completion, once it has a token."""
        logprobs = None if self.request.params.prompt_logprobs is None else self.prompt_logprobs
        return PromptInfo(self.sequence.num_cached_tokens or 0, logprobs, self._vector)

    def stats(self) -> CompletionStats:
        scheduled_time = self.sequence.first_scheduled_time
        assert scheduled_time is not None, "a completion that has finished has been scheduled"
        return CompletionStats(
            queue_seconds=scheduled_time - self.arrival_time,
            prefill_seconds=self.first_token_time - scheduled_time,
            decode_seconds=self.last_token_time - self.first_token_time,
            num_output_tokens=len(self.sequence.tokens) - len(self.request.prompt),
            num_reasoning_tokens=self._reasoning.num_tokens if self._reasoning else 0,
        )

    def _sample_request(
        self, row: int, tokens: "array[int]", matcher: GrammarMatcher | None, reasoning: ReasoningTracker | None
    ) -> SampleRequest:
        request = self.request
        params = request.params
        num_prompt_tokens = len(request.prompt)
        num_output_tokens = len(tokens) - num_prompt_tokens
        bias = self._bias
        if num_output_tokens < params.min_tokens:
            bias = self._bias_before_min_tokens
        if self._bad_words:
            bias = _forbid(bias, self._bad_words.forbidden_after(tokens, num_output_tokens))
        uniform = 0.0
        if params.temperature:
            uniform = _uniform(request.seed, self.index, num_output_tokens)
        allowed = None
        if matcher:
            allowed = matcher.allowed(request.end_tokens)
        forced_token = reasoning.forced_token if reasoning else None
        # In the middle of a character a grammar forbids the closing tag, which then waits for a later token.
        if forced_token is not None and (allowed is None or mask_allows(allowed, forced_token)):
            allowed = mask_of_one_token(forced_token)
        return SampleRequest(row, params, tokens, num_prompt_tokens, bias, uniform, allowed)

    def _finish(self, finish_reason: FinishReason, stop_reason: str | int | None) -> None:
        self.finish_reason = finish_reason
        self._stop_reason = stop_reason
        self._matcher = None
        if self._detokenizer and not self._stop_filter.matched:  # release the text that was being held back
            if self._reasoning:
                self._new_text.append(self._reasoning.flush())
            self._new_text.append(self._stop_filter.flush())
            self._new_text.append(self._detokenizer.flush())


def _cache_namespace(request: EngineRequest) -> bytes:
    """The salt is hashed behind a label, so that no client can choose one that stands for another prompt's pages."""
    if request.cache_salt is None:
        return b""
    return hashlib.sha256(b"cache_salt:" + request.cache_salt.encode()).digest()


def _forbid(bias: LogitBias, tokens: Sequence[int]) -> LogitBias:
    if not tokens:
        return bias
    return _to_logit_bias(dict(zip(bias.tokens, bias.values, strict=True)) | dict.fromkeys(tokens, -math.inf))


def _to_logit_bias(bias_of_token: Mapping[int, float]) -> LogitBias:
    return LogitBias(array("i", bias_of_token.keys()), array("f", bias_of_token.values()))


def _uniform(seed: int, index: int, position: int) -> float:
    """Returns the random number in [0, 1) with which completion `index` samples its output token at `position`.

    The number is a hash and not the next value of a generator, so scheduling cannot change what a sequence samples.
    """
    digest = hashlib.blake2b(b"%d %d %d" % (seed, index, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53  # a float holds 53 of the 64 bits
