"""Checks and tokenises what a caller asks for, and turns it into an EngineRequest."""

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
from engine.frontend.grammar import Grammar
from engine.frontend.grammar_matcher import GrammarCompiler, GrammarMatcher
from engine.frontend.output_processor import EngineRequest
from engine.frontend.tokenizer import Tokenizer

# A prompt is text, or {"prompt_token_ids": [...]}.
Prompt = str | Mapping[str, Sequence[int]]

# Text with more than this many characters for each position of the context is refused without being tokenised.
_MAX_CHARACTERS_PER_TOKEN = 256


@dataclass(frozen=True)
class InputProcessor:
    """`prompt`, `chat` and `text` each return an EngineRequest, or raise an EngineError that says what is wrong."""

    tokenizer: Tokenizer | None  # None with skip_tokenizer_init, and then so is the template
    template: ChatTemplate | None
    vocab_size: int
    max_model_len: int
    eos_tokens: frozenset[int]
    defaults: SamplingParams  # for a request that gives no sampling parameters
    seeds: random.Random  # for a request that gives no seed

    def prompt(self, prompt: Prompt, params: SamplingParams | None) -> EngineRequest:
        """Returns the request for a prompt of text or of token ids."""
        if isinstance(prompt, str):
            return self.text(prompt, params, add_special_tokens=True)
        tokens = None
        if isinstance(prompt, Mapping):
            tokens = prompt.get("prompt_token_ids")
        if not isinstance(tokens, Iterable):
            raise EngineError(f'a prompt is {prompt!r:.80}; expected text or {{"prompt_token_ids": [...]}}')
        return self._create_request(list(tokens), None, params)

    def chat(
        self, messages: Sequence[Message], params: SamplingParams | None, variables: Mapping[str, Any]
    ) -> EngineRequest:
        """Returns the request for the next reply in a conversation. `variables` go to the chat template."""
        conversation = self.control_tokens.escape(messages, variables)
        rendered = self.chat_template.render(conversation.messages, conversation.variables)
        # The template writes the special tokens itself.
        return self.text(conversation.prompt(rendered), params, add_special_tokens=False)

    def text(
        self, prompt: str | ChatPrompt, params: SamplingParams | None, *, add_special_tokens: bool
    ) -> EngineRequest:
        """Returns the request for plain text, or for a conversation that has been rendered already."""
        tokens = self.encode(prompt, add_special_tokens=add_special_tokens)
        prompt_text = prompt if isinstance(prompt, str) else prompt.text
        return self._create_request(tokens, prompt_text, params)

    def encode(self, prompt: str | ChatPrompt, *, add_special_tokens: bool) -> list[int]:
        """Returns a prompt's token ids. In a plain string, every spelling of a special token becomes that token."""
        tokenizer = self.require_tokenizer("a text prompt")
        num_characters = len(prompt if isinstance(prompt, str) else prompt.escaped)
        if num_characters > _MAX_CHARACTERS_PER_TOKEN * self.max_model_len:
            raise self._too_long_error(f"{num_characters} characters", min_output_tokens=1)
        if isinstance(prompt, str):
            return tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        return self.control_tokens.encode(prompt, add_special_tokens=add_special_tokens)

    def compile_grammar(self, request: EngineRequest) -> GrammarMatcher | None:
        """Returns a matcher at the start of the request's grammar, if it has one. Any thread may call this."""
        if request.grammar is None:
            return None
        with errors_for_field(request.grammar.field):
            return self._grammar_compiler.start(request.grammar.lark)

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
    def _grammar_compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.require_tokenizer("structured output"), self.vocab_size, self.eos_tokens)

    def _create_request(
        self, tokens: list[int], prompt_text: str | None, params: SamplingParams | None
    ) -> EngineRequest:
        if params is None:
            params = self.defaults
        if not isinstance(params, SamplingParams):
            raise EngineError(f"sampling_params is {params!r:.80}; expected a SamplingParams")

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
        return EngineRequest(
            prompt=prompt,
            prompt_text=prompt_text,
            # This also copies the parameters, so that the caller's later changes cannot reach the running request.
            params=replace(params, structured_outputs=None),
            seed=seed,
            max_tokens=max_tokens,
            end_tokens=end_tokens,
            grammar=grammar,
        )

    def _max_output_tokens(self, num_prompt_tokens: int, params: SamplingParams) -> int:
        """Returns `max_tokens`, cut to what the context has left after the prompt."""
        if not num_prompt_tokens:
            raise EngineError("the prompt is empty; it needs at least one token")
        tokens_left = self.max_model_len - num_prompt_tokens
        min_output_tokens = max(params.min_tokens, 1)
        if tokens_left < min_output_tokens:
            raise self._too_long_error(f"{num_prompt_tokens} tokens", min_output_tokens)
        if params.max_tokens is None:
            return tokens_left
        return min(params.max_tokens, tokens_left)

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
