"""The Python API. It turns its arguments into EngineRequests, and runs the engine core on the caller's own thread."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self, TypeVar, cast

from engine.config import EngineError, JsonConfig, SamplingParams
from engine.config.engine_args import EngineArgs
from engine.config.errors import BackendFailure
from engine.config.lora import LoRARequest
from engine.frontend.chat_processor import ChatProcessor, Conversation
from engine.frontend.chat_template import ChatTemplate, Message
from engine.frontend.grammar_matcher import GrammarMatcher
from engine.frontend.input_processor import Prompt
from engine.frontend.logprobs import with_decoded_tokens
from engine.frontend.messages import read_functions, read_messages
from engine.frontend.output_processor import CompletionState, EngineRequest
from engine.frontend.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprobs,
    PromptInfo,
    RequestMetrics,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from engine.frontend.pooling import PoolingProcessor
from engine.frontend.public_tokenizer import PublicTokenizer, is_list_of_conversations
from engine.runtime.core import EngineCore
from engine.runtime.startup import create_engine_core
from engine.runtime.step_lock import StepLock
from engine.runtime.weight_update import update_weights
from engine.worker.progress import progress_bar

Tools = Sequence[Mapping[str, Any]]
ParamsArgument = SamplingParams | Sequence[SamplingParams] | None
LoraArgument = LoRARequest | Sequence[LoRARequest | None] | None
T = TypeVar("T")


class _CompiledRequest(NamedTuple):
    """A request that can no longer be refused: it has been checked, and its grammar, if any, has been compiled."""

    request: EngineRequest
    matcher: GrammarMatcher | None


class LLM:
    """A loaded model. Calls from several threads, and streams that are open together, are batched with each other."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """`model` is a Hugging Face name or a folder. docs/engine.md and `engine generate --help` list the options."""
        self._engine_core: EngineCore | None = create_engine_core(model, EngineArgs.from_dict(options))
        self._step_lock = StepLock(self._engine)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: ParamsArgument = None,
        *,
        use_tqdm: bool = False,
        priority: Sequence[int] | None = None,
        lora_request: LoraArgument = None,
    ) -> list[RequestOutput]:
        """Completes each prompt, and returns the results in the same order. Every prompt is checked before any runs."""
        input_processor = self._engine.input_processor
        prompt_list = _as_prompt_list(prompts)
        all_params = _one_for_each(sampling_params, len(prompt_list), "sampling_params")
        loras = _one_for_each(lora_request, len(prompt_list), "lora_request")
        priorities = [0] * len(prompt_list) if priority is None else priority
        if not isinstance(priorities, Sequence) or len(priorities) != len(prompt_list):
            raise EngineError(f"priority is {priority!r:.80}; expected a list with one integer for each prompt")
        requests = []
        for prompt, params, prompt_priority, lora in zip(prompt_list, all_params, priorities, loras, strict=True):
            request = input_processor.prompt(prompt, params)
            requests.append(self._compile(input_processor.with_scheduling(request, prompt_priority), lora))
        return self._run_to_completion(requests, self._request_output, show_progress=bool(use_tqdm))

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: ParamsArgument = None,
        *,
        use_tqdm: bool = False,
        tools: Tools | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        lora_request: LoraArgument = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each conversation in a list. A tool call stays in the reply's text."""
        chat_processor = self._chat_processor if chat_template is None else self._chat_processor_for(chat_template)
        message_lists = _as_conversation_list(messages)
        all_params = _one_for_each(sampling_params, len(message_lists), "sampling_params")
        loras = _one_for_each(lora_request, len(message_lists), "lora_request")
        requests = []
        for message_list, params, lora in zip(message_lists, all_params, loras, strict=True):
            conversation = replace(
                _conversation(message_list, tools, chat_template_kwargs),
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            requests.append(self._compile(chat_processor.create_unparsed_request(conversation, params), lora))
        return self._run_to_completion(requests, self._request_output, show_progress=bool(use_tqdm))

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, *, lora_request: LoRARequest | None = None
    ) -> Iterator[CompletionOutput]:
        """Yields each new piece of the prompt's completions. Closing or dropping the iterator aborts the request."""
        request = self._engine.input_processor.prompt(prompt, sampling_params)
        return self._stream(self._compile(request, lora_request))

    def stream_chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
    ) -> Iterator[CompletionOutput]:
        """Yields each new piece of the reply to one conversation, as `stream` does for a prompt."""
        request = self._chat_processor.create_unparsed_request(
            _conversation(messages, tools, chat_template_kwargs), sampling_params
        )
        return self._stream(self._compile(request, lora_request))

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = False,
        truncate_prompt_tokens: int | None = None,
        dimensions: int | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Returns the embedding of each text. With `truncate_prompt_tokens=-1`, one that is too long is cut to fit."""
        processor = PoolingProcessor.create(self._engine.input_processor, truncate_prompt_tokens)
        processor.check_dimensions(dimensions)
        requests = [processor.embedding_request(_text_or_tokens(prompt)) for prompt in _as_prompt_list(prompts)]
        return [
            EmbeddingRequestOutput(request.prompt, EmbeddingOutput(processor.embedding(result, dimensions).tolist()))
            for request, result in zip(requests, self._pool(requests, use_tqdm), strict=True)
        ]

    def score(
        self,
        query: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        use_tqdm: bool = False,
        truncate_prompt_tokens: int | None = None,
    ) -> list[ScoringRequestOutput]:
        """Returns how well each document matches the query, or its own query if there is a list of those."""
        processor = PoolingProcessor.create(self._engine.input_processor, truncate_prompt_tokens)
        queries, document_list = (cast(list[str], _as_prompt_list(texts)) for texts in (query, documents))
        requests = processor.score_requests(queries, document_list)
        scores = processor.scores(self._pool(requests, use_tqdm), len(document_list))
        return [
            ScoringRequestOutput(requests[index].prompt, ScoringOutput(score)) for index, score in enumerate(scores)
        ]

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns what a call without `sampling_params` uses. It comes from the checkpoint's generation_config.json."""
        return self._engine.input_processor.defaults.clone()

    def get_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self._chat_processor)

    def update_weights(self, folder: str | os.PathLike[str]) -> None:
        """Finishes every running request, and then replaces the weights with those of the checkpoint in `folder`."""
        with self._step_lock:
            while self._engine.active_completions:
                self._engine.step()
            try:
                update_weights(self._engine, folder)
            except BackendFailure:  # the old weights are gone too
                self._engine.close()
                self._engine_core = None
                raise

    def close(self) -> None:
        """Frees the weights, the KV cache and the threads."""
        with self._step_lock:
            if self._engine_core:
                self._engine_core.close()
                self._engine_core = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _engine(self) -> EngineCore:
        if self._engine_core is None:
            raise EngineError("this LLM has been closed")
        return self._engine_core

    @cached_property
    def _chat_processor(self) -> ChatProcessor:
        self._engine.input_processor.require_tokenizer("chat, like get_tokenizer,")
        return ChatProcessor.create(self._engine.input_processor)

    def _chat_processor_for(self, chat_template: str) -> ChatProcessor:
        if not isinstance(chat_template, str) or not chat_template.strip():
            raise EngineError(f"chat_template is {chat_template!r:.80}; expected the text of a Jinja template")
        input_processor = self._engine.input_processor
        template = ChatTemplate(JsonConfig(input_processor.chat_template.settings), chat_template)
        return ChatProcessor.create(replace(input_processor, template=template))

    def _compile(self, request: EngineRequest, lora: LoRARequest | None) -> _CompiledRequest:
        """The step lock is not held here, so a grammar that is slow to compile holds up no other caller."""
        if lora is not None:
            if not isinstance(lora, LoRARequest):
                raise EngineError(f"lora_request is {lora!r:.80}; expected LoRARequest(name, id, path)")
            request = replace(request, lora=lora)
        return _CompiledRequest(request, self._engine.input_processor.compile_grammar(request))

    def _pool(self, requests: list[EngineRequest], show_progress: bool) -> list[PromptInfo]:
        compiled = [_CompiledRequest(request, None) for request in requests]
        return self._run_to_completion(
            compiled, lambda completions: completions[0].prompt_info(), show_progress=bool(show_progress)
        )

    def _run_to_completion(
        self, requests: list[_CompiledRequest], result_of: Callable[[list[CompletionState]], T], *, show_progress: bool
    ) -> list[T]:
        with (
            self._submit(requests) as completions_by_request,
            progress_bar("Generating", enabled=show_progress) as advance,
        ):
            for completions in completions_by_request:
                for completion in completions:
                    while not completion.finish_reason:
                        with self._step_lock:
                            self._engine.step()
                advance(1 / len(requests))
            with self._step_lock:  # another thread may still be appending the last step's tokens
                return [result_of(completions) for completions in completions_by_request]

    def _stream(self, request: _CompiledRequest) -> Iterator[CompletionOutput]:
        with self._submit([request]) as (unfinished,):
            while unfinished:
                with self._step_lock:
                    # A step that another caller ran may have produced tokens for this request already.
                    if not any(completion.has_new_output for completion in unfinished):
                        self._engine.step()
                    outputs = [self._take_output(completion) for completion in unfinished if completion.has_new_output]
                    unfinished = [completion for completion in unfinished if not completion.finish_reason]
                yield from outputs

    @contextmanager
    def _submit(self, requests: list[_CompiledRequest]) -> Iterator[list[list[CompletionState]]]:
        """Adds the requests to the engine core, and frees their KV pages on exit, even if the exit is by Ctrl-C."""
        completions_by_request: list[list[CompletionState]] = []
        try:
            with self._step_lock:
                for request, matcher in requests:
                    completions_by_request.append(self._engine.add(request, matcher))
            yield completions_by_request
        finally:
            self._step_lock.abort(chain.from_iterable(completions_by_request))

    def _request_output(self, completions: list[CompletionState]) -> RequestOutput:
        """Returns the result of one request, all of whose completions have finished."""
        first = completions[0]
        prompt_info = first.prompt_info()
        prompt_logprobs = None
        if prompt_info.logprobs is not None:
            prompt_logprobs = [None if entry is None else self._decoded(entry) for entry in prompt_info.logprobs]
        finished_time = max(completion.last_token_time for completion in completions)
        return RequestOutput(
            prompt=first.request.prompt_text,
            prompt_token_ids=first.request.prompt,
            prompt_logprobs=prompt_logprobs,
            outputs=[self._take_output(completion) for completion in completions],
            num_cached_tokens=prompt_info.cached_tokens,
            metrics=RequestMetrics(first.arrival_time, first.first_token_time, finished_time),
        )

    def _take_output(self, completion: CompletionState) -> CompletionOutput:
        output = completion.take_output()
        if output.logprobs is None:
            return output
        return replace(output, logprobs=[self._decoded(entry) for entry in output.logprobs])

    def _decoded(self, logprobs: Logprobs) -> Logprobs:
        tokenizer = self._engine.input_processor.tokenizer
        return logprobs if tokenizer is None else with_decoded_tokens(logprobs, tokenizer)


def _conversation(
    messages: Sequence[Message], tools: Tools | None, variables: Mapping[str, Any] | None
) -> Conversation:
    return Conversation(
        messages=read_messages(messages), tools=read_functions(tools or ()), chat_template_kwargs=variables or {}
    )


def _as_prompt_list(prompts: Prompt | Sequence[Prompt]) -> list[Prompt]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]  # the input processor refuses whatever is not a prompt
    return list(prompts)


def _text_or_tokens(prompt: Prompt) -> str | list[int]:
    match prompt:
        case str(text) | {"prompt": str(text)}:
            return text
        case {"prompt_token_ids": list(tokens)}:
            return tokens
    raise EngineError(f'a prompt is {prompt!r:.80}; expected text or {{"prompt_token_ids": [...]}}')


def _as_conversation_list(messages: Sequence[Message] | Sequence[Sequence[Message]]) -> Sequence[Sequence[Message]]:
    if is_list_of_conversations(messages):
        return cast(Sequence[Sequence[Message]], messages)
    return [cast(Sequence[Message], messages)]


def _one_for_each(argument: T | Sequence[T | None] | None, count: int, name: str) -> Sequence[T | None]:
    """Returns the value for each of `count` prompts, from an argument that is one value for all or a list."""
    if not isinstance(argument, Sequence):
        return [argument] * count
    if len(argument) != count:
        raise EngineError(f"there are {len(argument)} {name} for {count} prompts; give one, or one for each")
    return argument
