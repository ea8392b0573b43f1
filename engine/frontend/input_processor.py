"""Checks what a caller asks for, and turns it into Requests."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from engine.config import EngineError, SamplingParams
from engine.config.errors import check_integer
from engine.config.field_errors import FieldError, TooLongError, errors_for_field
from engine.frontend.chat_template import ChatTemplate, Message
from engine.frontend.control_tokens import ChatPrompt, ControlTokens
from engine.frontend.grammar import to_lark
from engine.frontend.grammar_matcher import GrammarCompiler, GrammarMatcher
from engine.frontend.output_processor import EngineRequest
from engine.frontend.tokenizer import Tokenizer

Prompt = str | Mapping[str, Sequence[int]]

_CHARACTERS_A_TOKEN = 256  # text longer than this many for each position is refused without being tokenised


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    vocab_size: int
    max_model_len: int
    eos_tokens: frozenset[int]
    defaults: SamplingParams
    seeds: random.Random

    def prompt(self, prompt: Prompt, params: SamplingParams | None) -> EngineRequest:
        if isinstance(prompt, str):
            return self.text(prompt, params, add_special_tokens=True)
        tokens = prompt.get("prompt_token_ids") if isinstance(prompt, Mapping) else None
        if not isinstance(tokens, Iterable):
            raise EngineError(f'a prompt is {prompt!r:.80}; expected text or {{"prompt_token_ids": [...]}}')
        return self._request(None, list(tokens), params)

    def chat(
        self, messages: Sequence[Message], params: SamplingParams | None, variables: Mapping[str, Any]
    ) -> EngineRequest:
        conversation = self.control_tokens.escape(messages, variables)
        prompt = conversation.prompt(self.chat_template.render(conversation.messages, conversation.variables))
        return self.text(prompt, params, add_special_tokens=False)  # the template has them

    def text(
        self, prompt: str | ChatPrompt, params: SamplingParams | None, *, add_special_tokens: bool
    ) -> EngineRequest:
        tokens = self.encode(prompt, add_special_tokens=add_special_tokens)
        return self._request(prompt if isinstance(prompt, str) else prompt.text, tokens, params)

    @cached_property
    def control_tokens(self) -> ControlTokens:
        template = self.chat_template
        return ControlTokens(self.tokenizer_for("chat"), template.source(tools=False) + template.source(tools=True))

    @property
    def chat_template(self) -> ChatTemplate:
        if self.template is None:
            raise _needs_tokenizer("chat")
        return self.template

    def tokenizer_for(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise _needs_tokenizer(what)
        return self.tokenizer

    def encode(self, prompt: str | ChatPrompt, *, add_special_tokens: bool) -> list[int]:
        """In a plain string, every spelling of a special token becomes that token."""
        tokenizer = self.tokenizer_for("a text prompt")
        length = len(prompt if isinstance(prompt, str) else prompt.escaped)
        if length > _CHARACTERS_A_TOKEN * self.max_model_len:
            raise self._too_long(f"{length} characters")
        if isinstance(prompt, str):
            return tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        return self.control_tokens.encode(prompt, add_special_tokens=add_special_tokens)

    def _request(self, text: str | None, tokens: list[int], params: SamplingParams | None) -> EngineRequest:
        params = self.defaults if params is None else params
        if not isinstance(params, SamplingParams):
            raise EngineError(f"sampling_params is {params!r:.80}; expected a SamplingParams")
        if not tokens:
            raise EngineError("the prompt is empty; it needs at least one token")
        room = self.max_model_len - len(tokens)
        if room < max(params.min_tokens, 1):
            raise self._too_long(f"{len(tokens)} tokens", max(params.min_tokens, 1))
        if params.stop:
            with errors_for_field("stop"):
                self.tokenizer_for("a stop string")
        with errors_for_field("stop_token_ids"):
            stops = frozenset(self.in_vocabulary("stop_token_ids", params.stop_token_ids or ()))
        end_tokens = stops if params.ignore_eos else stops | self.eos_tokens
        if params.min_tokens and len(end_tokens) == self.vocab_size:
            raise FieldError("min_tokens cannot be met: every token of the vocabulary is a stop token", "min_tokens")
        with errors_for_field("logit_bias"):
            self.in_vocabulary("logit_bias", params.logit_bias or ())
        return EngineRequest(
            text=text,
            prompt=self.in_vocabulary("the prompt", tokens),
            params=replace(params),
            seed=self.seeds.getrandbits(64) if params.seed is None else params.seed,
            max_tokens=min(params.max_tokens or room, room),
            end_tokens=end_tokens,
            matcher=self._matcher(params),
        )

    def _matcher(self, params: SamplingParams) -> GrammarMatcher | None:
        with errors_for_field("structured_outputs"):
            return (
                self._grammar_compiler.start(to_lark(params.structured_outputs)) if params.structured_outputs else None
            )

    @cached_property
    def _grammar_compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer_for("structured output"), self.vocab_size, self.eos_tokens)

    def in_vocabulary(self, where: str, tokens: Iterable[int]) -> list[int]:
        name, size = f"a token id in {where}", self.vocab_size
        return [t if type(t) is int and 0 <= t < size else check_integer(name, t, 0, size - 1) for t in tokens]

    def _too_long(self, length: str, output: int = 1) -> EngineError:
        return TooLongError(
            f"the prompt is too long: {length}, and at least {output} of output, "
            f"do not fit in max_model_len, which is {self.max_model_len} tokens"
        )


def _needs_tokenizer(what: str) -> EngineError:
    return EngineError(f"{what} needs the tokeniser, which skip_tokenizer_init leaves out")
