"""The Python API. It turns its arguments into EngineRequests, and runs the engine core on the caller's own thread."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple, Self, cast

from engine.config import EngineError, SamplingParams
from engine.config.engine_args import EngineArgs
from engine.frontend.chat_template import Message
from engine.frontend.grammar_matcher import GrammarMatcher
from engine.frontend.input_processor import Prompt
from engine.frontend.output_processor import CompletionState, EngineRequest
from engine.frontend.outputs import CompletionOutput, RequestMetrics, RequestOutput
from engine.runtime.core import EngineCore
from engine.runtime.startup import create_engine_core
from engine.runtime.step_lock import StepLock

ParamsArgument = SamplingParams | Sequence[SamplingParams] | None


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
        self, prompts: Prompt | Sequence[Prompt], sampling_params: ParamsArgument = None
    ) -> list[RequestOutput]:
        """Completes each prompt, and returns the results in the same order. Every prompt is checked before any runs."""
        prompt_list = _as_prompt_list(prompts)
        requests = []
        for prompt, params in zip(prompt_list, _params_for_each(sampling_params, len(prompt_list)), strict=True):
            requests.append(self._compile(self._engine.input_processor.prompt(prompt, params)))
        return self._run_to_completion(requests)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: ParamsArgument = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each conversation in a list."""
        conversations = _as_conversation_list(messages)
        all_params = _params_for_each(sampling_params, len(conversations))
        requests = []
        for conversation, params in zip(conversations, all_params, strict=True):
            request = self._engine.input_processor.chat(conversation, params, chat_template_kwargs or {})
            requests.append(self._compile(request))
        return self._run_to_completion(requests)

    def stream(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> Iterator[CompletionOutput]:
        """Yields each new piece of the prompt's completions. Closing or dropping the iterator aborts the request."""
        request = self._engine.input_processor.prompt(prompt, sampling_params)
        return self._stream(self._compile(request))

    def stream_chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[CompletionOutput]:
        """Yields each new piece of the reply to one conversation, as `stream` does for a prompt."""
        request = self._engine.input_processor.chat(messages, sampling_params, chat_template_kwargs or {})
        return self._stream(self._compile(request))

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns what a call without `sampling_params` uses. It comes from the checkpoint's generation_config.json."""
        return self._engine.input_processor.defaults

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

    def _compile(self, request: EngineRequest) -> _CompiledRequest:
        """The step lock is not held here, so a grammar that is slow to compile holds up no other caller."""
        return _CompiledRequest(request, self._engine.input_processor.compile_grammar(request))

    def _run_to_completion(self, requests: list[_CompiledRequest]) -> list[RequestOutput]:
        with self._submit(requests) as completions_by_request:
            for completions in completions_by_request:
                for completion in completions:
                    while not completion.finish_reason:
                        with self._step_lock:
                            self._engine.step()
            with self._step_lock:  # another thread may still be appending the last step's tokens
                return [_request_output(completions) for completions in completions_by_request]

    def _stream(self, request: _CompiledRequest) -> Iterator[CompletionOutput]:
        with self._submit([request]) as (unfinished,):
            while unfinished:
                with self._step_lock:
                    # A step that another caller ran may have produced tokens for this request already.
                    if not any(completion.has_new_output for completion in unfinished):
                        self._engine.step()
                    outputs = [completion.take_output() for completion in unfinished if completion.has_new_output]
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


def _as_prompt_list(prompts: Prompt | Sequence[Prompt]) -> list[Prompt]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]  # the input processor refuses whatever is not a prompt
    return list(prompts)


def _as_conversation_list(messages: Sequence[Message] | Sequence[Sequence[Message]]) -> Sequence[Sequence[Message]]:
    is_nested = isinstance(messages, list | tuple) and len(messages) > 0 and isinstance(messages[0], list | tuple)
    if is_nested:
        return cast(Sequence[Sequence[Message]], messages)
    return [cast(Sequence[Message], messages)]


def _params_for_each(params: ParamsArgument, count: int) -> Sequence[SamplingParams | None]:
    """Returns the sampling parameters of each of `count` prompts."""
    if not isinstance(params, Sequence):
        return [params] * count
    if len(params) != count:
        raise EngineError(f"there are {len(params)} sampling_params for {count} prompts; give one, or one for each")
    return params


def _request_output(completions: list[CompletionState]) -> RequestOutput:
    """Returns the result of one request, all of whose completions have finished."""
    first = completions[0]
    prompt_info = first.prompt_info()
    finished_time = max(completion.last_token_time for completion in completions)
    return RequestOutput(
        prompt=first.request.prompt_text,
        prompt_token_ids=first.request.prompt,
        prompt_logprobs=prompt_info.logprobs,
        outputs=[completion.take_output() for completion in completions],
        num_cached_tokens=prompt_info.cached_tokens,
        metrics=RequestMetrics(first.arrival_time, first.first_token_time, finished_time),
    )
