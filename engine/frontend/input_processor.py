"""Checks and tokenises what a caller asks for, and turns it into an EngineRequest."""

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from engine.config import EngineError, PoolingConfig, SamplingParams
from engine.config.errors import check_integer
from engine.config.field_errors import FieldError, TooLongError, errors_for_field
from engine.frontend.bad_words import TokenizedWords, tokenize_bad_words
from engine.frontend.chat_template import ChatTemplate
from engine.frontend.control_tokens import ChatPrompt, ControlTokens
from engine.frontend.grammar import Grammar
from engine.frontend.grammar_matcher import GrammarCompiler, GrammarMatcher
from engine.frontend.images.prompts import ImagePrompts
from engine.frontend.output_processor import EngineRequest
from engine.frontend.tokenizer import Tokenizer

# A prompt is text, {"prompt": text} or {"prompt_token_ids": [...]}. A mapping may also have a "cache_salt".
Prompt = str | Mapping[str, Any]

_MAX_CACHE_SALT_CHARACTERS = 1024

# Text with more than this many characters for each position of the context is refused without being tokenised.
_MAX_CHARACTERS_PER_TOKEN = 256


@dataclass(frozen=True)
class InputProcessor:
    """`prompt` and `text` each return an EngineRequest, or raise an EngineError that says what is wrong."""

    tokenizer: Tokenizer | None  # None with skip_tokenizer_init, and then so is the template
    template: ChatTemplate | None
    vocab_size: int
    max_model_len: int
    eos_tokens: frozenset[int]
    defaults: SamplingParams  # for a request that gives no sampling parameters
    seeds: random.Random  # for a request that gives no seed
    allows_priority: bool = False  # the scheduling policy is "priority"
    max_output_tokens: int | None = None  # a limit for every request, whatever its `max_tokens`
    pooling: PoolingConfig | None = None  # a model that has this takes only PoolingProcessor's requests
    images: ImagePrompts | None = None  # None for a model without a vision tower

    @property
    def max_characters(self) -> int:
        return _MAX_CHARACTERS_PER_TOKEN * self.max_model_len

    def require_generation(self) -> None:
        if self.pooling:
            outputs = (
                "embeddings (embed, /v1/embeddings)" if self.pooling.task == "embed" else "scores (score, /v1/rerank)"
            )
            raise EngineError(f"this model generates no text; it gives {outputs}")

    def prompt(self, prompt: Prompt, params: SamplingParams | None) -> EngineRequest:
        """Returns the request for a prompt of text or of token ids."""
        if isinstance(prompt, str):
            return self.text(prompt, params, add_special_tokens=True)
        fields = prompt if isinstance(prompt, Mapping) else {}
        for name in "multi_modal_data", "prompt_embeds":
            if fields.get(name) is not None:
                raise EngineError(f"a prompt has {name}, which is not supported; give images in a message to `chat`")
        if isinstance(fields.get("prompt_token_ids"), Iterable):
            request = self._create_request(list(fields["prompt_token_ids"]), None, params)
        elif isinstance(fields.get("prompt"), str) and fields.keys() <= {"prompt", "cache_salt"}:
            request = self.text(fields["prompt"], params, add_special_tokens=True)
        else:
            raise EngineError(f'a prompt is {prompt!r:.80}; expected text or {{"prompt_token_ids": [...]}}')
        return self.with_scheduling(request, cache_salt=fields.get("cache_salt"))

    def with_scheduling(self, request: EngineRequest, priority: int = 0, cache_salt: object = None) -> EngineRequest:
        """Returns the request with a priority and a salt for the prefix cache, each only if it is given."""
        if priority != 0:
            with errors_for_field("priority"):
                request = replace(request, priority=check_integer("priority", priority, -(2**63), 2**63 - 1))
                if not self.allows_priority:
                    raise EngineError("a priority other than 0 needs an engine with --scheduling-policy priority")
        if cache_salt is not None:
            is_text = isinstance(cache_salt, str) and cache_salt.isprintable()
            if not is_text or not 0 < len(str(cache_salt)) <= _MAX_CACHE_SALT_CHARACTERS:
                message = f"cache_salt must be a string of 1 to {_MAX_CACHE_SALT_CHARACTERS} printable characters"
                raise FieldError(message, "cache_salt")
            request = replace(request, cache_salt=str(cache_salt))
        return request

    def checked_copy(self, params: SamplingParams | None) -> SamplingParams:
        """Returns a copy of the parameters, or of the defaults, which the caller's later changes cannot reach."""
        if params is None:
            params = self.defaults
        if not isinstance(params, SamplingParams):
            raise EngineError(f"sampling_params is {params!r:.80}; expected a SamplingParams")
        return params.clone()

    def text(
        self, prompt: str | ChatPrompt, params: SamplingParams | None, *, add_special_tokens: bool
    ) -> EngineRequest:
        """Returns the request for plain text, or for a conversation that has been rendered already."""
        tokens = self.encode(prompt, add_special_tokens=add_special_tokens)
        prompt_text = prompt if isinstance(prompt, str) else prompt.text
        num_leading_special_tokens = len(self.special_tokens_around_text[0]) if add_special_tokens else 0
        request = self._create_request(tokens, prompt_text, params, num_leading_special_tokens)
        if self.images and isinstance(prompt, ChatPrompt):
            return replace(request, images=self.images.locate(prompt.images, request.prompt))
        return request

    def encode(self, prompt: str | ChatPrompt, *, add_special_tokens: bool) -> list[int]:
        """Returns a prompt's token ids. In a plain string, every spelling of a special token becomes that token."""
        tokenizer = self.require_tokenizer("a text prompt")
        num_characters = len(prompt if isinstance(prompt, str) else prompt.escaped)
        if num_characters > self.max_characters:
            raise self._too_long_error(f"{num_characters} characters", min_output_tokens=1)
        if isinstance(prompt, str):
            return tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        return self.control_tokens.encode(prompt, add_special_tokens=add_special_tokens)

    def compile_grammar(self, request: EngineRequest) -> GrammarMatcher | None:
        """Returns a matcher at the start of the request's grammar, if it has one. Any thread may call this."""
        if request.grammar is None:
            return None
        with errors_for_field(request.grammar.field):
            return self._grammar_compiler.start_grammar(request.grammar)

    def check_token_ids(self, where: str, tokens: Iterable[int]) -> list[int]:
        """Returns the tokens as Python ints, or raises if one is not in the vocabulary. `where` is for the error."""
        vocab_size = self.vocab_size
        checked = []
        for token in tokens:
            if type(token) is not int or not 0 <= token < vocab_size:  # the full check is too slow for every token
                token = check_integer(f"a token id in {where}", token, 0, vocab_size - 1)
            checked.append(token)
        return checked

    def require_tokenizer(self, feature: str) -> Tokenizer:
        """Returns the tokeniser, or raises an error that says that `feature` needs it."""
        if self.tokenizer is None:
            raise _no_tokenizer_error(feature)
        return self.tokenizer

    @property
    def chat_template(self) -> ChatTemplate:
        if self.template is None:
            raise _no_tokenizer_error("chat")
        return self.template

    @cached_property
    def control_tokens(self) -> ControlTokens:
        template_sources = self.chat_template.source(tools=False) + self.chat_template.source(tools=True)
        return ControlTokens(self.require_tokenizer("chat"), template_sources)

    @cached_property
    def special_tokens_around_text(self) -> tuple[list[int], list[int]]:
        """The tokens, such as BOS, that the tokeniser puts before a text, and those that it puts after it."""
        if self.tokenizer is None:
            return [], []
        tokens, text_tokens = self.tokenizer.encode("a"), self.tokenizer.encode("a", add_special_tokens=False)
        before = list(takewhile(lambda token: token not in text_tokens, tokens))
        return before, tokens[len(before) + len(text_tokens) :]

    @cached_property
    def _grammar_compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.require_tokenizer("structured output"), self.vocab_size, self.eos_tokens)

    def _create_request(
        self,
        tokens: list[int],
        prompt_text: str | None,
        params: SamplingParams | None,
        num_leading_special_tokens: int = 0,
    ) -> EngineRequest:
        self.require_generation()
        params = self.checked_copy(params)
        if params.thinking_token_budget not in (None, -1):  # ChatProcessor takes it out of a chat's parameters
            raise FieldError("thinking_token_budget applies only to a chat's reply", "thinking_token_budget")

        num_kept_tokens = self._num_tokens_after_truncation(params)
        if num_kept_tokens is not None and len(tokens) > num_kept_tokens:
            num_leading = min(num_leading_special_tokens, num_kept_tokens - 1)
            tokens = tokens[:num_leading] + tokens[num_leading - num_kept_tokens :]
            prompt_text = None  # the tokens no longer spell it
        max_tokens = self._max_output_tokens(len(tokens), params)
        if params.stop:
            with errors_for_field("stop"):
                self.require_tokenizer("a stop string")
        end_tokens = self._end_tokens(params)
        with errors_for_field("logit_bias"):
            self.check_token_ids("logit_bias", params.logit_bias or ())
        prompt = self.check_token_ids("the prompt", tokens)

        seed = params.seed
        if seed is None:
            seed = self.seeds.getrandbits(64)
        grammar = None
        if params.structured_outputs:
            grammar = Grammar.from_params(params.structured_outputs, "structured_outputs")
            params.structured_outputs = None
        return EngineRequest(
            prompt=prompt,
            prompt_text=prompt_text,
            params=params,
            seed=seed,
            max_tokens=max_tokens,
            end_tokens=end_tokens,
            grammar=grammar,
            bad_words=self._bad_words(params),
        )

    def _num_tokens_after_truncation(self, params: SamplingParams) -> int | None:
        """With -1, the prompt keeps as many tokens as leave room for the output."""
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens
        return max(self.max_model_len - (params.max_tokens or max(params.min_tokens, 1)), 1)

    def _bad_words(self, params: SamplingParams) -> TokenizedWords:
        if not params.bad_words:
            return ()
        with errors_for_field("bad_words"):
            words = tokenize_bad_words(self.require_tokenizer("bad_words"), tuple(params.bad_words))
            self.check_token_ids("bad_words", [word[-1] for word in words])
        return words

    def _max_output_tokens(self, num_prompt_tokens: int, params: SamplingParams) -> int:
        """Returns `max_tokens`, cut to what the context has left after the prompt."""
        if not num_prompt_tokens:
            raise EngineError("the prompt is empty; it needs at least one token")
        tokens_left = self.max_model_len - num_prompt_tokens
        min_output_tokens = max(params.min_tokens, 1)
        if tokens_left < min_output_tokens:
            raise self._too_long_error(f"{num_prompt_tokens} tokens", min_output_tokens)
        return min(limit for limit in (tokens_left, params.max_tokens, self.max_output_tokens) if limit is not None)

    def _end_tokens(self, params: SamplingParams) -> frozenset[int]:
        with errors_for_field("stop_token_ids"):
            end_tokens = frozenset(self.check_token_ids("stop_token_ids", params.stop_token_ids or ()))
        if not params.ignore_eos:
            end_tokens |= self.eos_tokens
        if params.min_tokens and len(end_tokens) == self.vocab_size:
            raise FieldError("min_tokens cannot be met: every token of the vocabulary is a stop token", "min_tokens")
        return end_tokens

    def _too_long_error(self, prompt_length: str, min_output_tokens: int) -> EngineError:
        return TooLongError(
            f"the prompt is too long: {prompt_length}, and at least {min_output_tokens} of output, "
            f"do not fit in max_model_len, which is {self.max_model_len} tokens"
        )


def _no_tokenizer_error(feature: str) -> EngineError:
    return EngineError(f"{feature} needs the tokeniser, which skip_tokenizer_init leaves out")
