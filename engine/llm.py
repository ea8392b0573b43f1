"""The Python API."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, cast

from engine.config import EngineError, SamplingParams
from engine.config.engine_args import EngineArgs
from engine.frontend.chat_template import Message
from engine.frontend.input_processor import Prompt
from engine.frontend.output_processor import CompletionState, EngineRequest
from engine.frontend.outputs import CompletionOutput, RequestMetrics, RequestOutput
from engine.runtime.core import EngineCore
from engine.runtime.startup import create_engine_core
from engine.runtime.step_lock import StepLock

ParamsArgument = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. Calls from several threads, and streams that are open together, share its batches."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """`model` is a hub name or a folder. docs/engine.md and `engine generate --help` list the options."""
        self._open: EngineCore | None = create_engine_core(model, EngineArgs.of(options))
        self._step_lock = StepLock(self._engine)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: ParamsArgument = None
    ) -> list[RequestOutput]:
        """Completes each prompt. Every prompt is checked before any runs."""
        several = isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping)
        listed = list(cast(Iterable[Prompt], prompts if several else [prompts]))
        return self._complete(
            list(map(self._engine.input_processor.prompt, listed, _each(sampling_params, len(listed))))
        )

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: ParamsArgument = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each of several."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations = cast(Sequence[Sequence[Message]], messages if several else [messages])
        pairs = zip(conversations, _each(sampling_params, len(conversations)), strict=True)
        return self._complete([self._engine.input_processor.chat(*pair, chat_template_kwargs or {}) for pair in pairs])

    def stream(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> Iterator[CompletionOutput]:
        """Yields what is new of a completion as it is made. Closing or dropping the iterator aborts the request."""
        return self._stream(self._engine.input_processor.prompt(prompt, sampling_params))

    def stream_chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[CompletionOutput]:
        return self._stream(self._engine.input_processor.chat(messages, sampling_params, chat_template_kwargs or {}))

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request with no `sampling_params` uses, from the checkpoint's generation_config.json."""
        return self._engine.input_processor.defaults

    def close(self) -> None:
        """Frees the weights, the cache and the threads."""
        with self._step_lock:
            if self._open:
                self._open.close()
                self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _engine(self) -> EngineCore:
        if self._open is None:
            raise EngineError("this LLM has been closed")
        return self._open

    def _complete(self, requests: list[EngineRequest]) -> list[RequestOutput]:
        with self._submitted(requests) as groups:
            for group in groups:
                for completion in group:
                    while not completion.finish_reason:
                        with self._step_lock:
                            self._engine.step()
            with self._step_lock:  # another thread may still be handing out the last step's tokens
                return [_output(group) for group in groups]

    def _stream(self, request: EngineRequest) -> Iterator[CompletionOutput]:
        with self._submitted([request]) as (unfinished,):
            while unfinished:
                with self._step_lock:
                    if not any(completion.has_new_output for completion in unfinished):
                        self._engine.step()
                    deltas = [completion.take_output() for completion in unfinished if completion.has_new_output]
                    unfinished = [completion for completion in unfinished if not completion.finish_reason]
                yield from deltas

    @contextmanager
    def _submitted(self, requests: list[EngineRequest]) -> Iterator[list[list[CompletionState]]]:
        """However the caller leaves, by Ctrl-C too, its requests give their pages back."""
        groups: list[list[CompletionState]] = []
        try:
            with self._step_lock:
                groups.extend(map(self._engine.add, requests))
            yield groups
        finally:
            self._step_lock.abort(completion for group in groups for completion in group)


def _each(params: ParamsArgument, count: int) -> Sequence[SamplingParams | None]:
    if not isinstance(params, Sequence):
        return [params] * count
    if len(params) != count:
        raise EngineError(f"there are {len(params)} sampling_params for {count} prompts; give one, or one for each")
    return params


def _output(group: list[CompletionState]) -> RequestOutput:
    first, request = group[0], group[0].request
    return RequestOutput(
        prompt=request.text,
        prompt_token_ids=request.prompt,
        prompt_logprobs=None if request.params.prompt_logprobs is None else first.prompt_logprobs,
        outputs=[completion.take_output() for completion in group],
        num_cached_tokens=first.sequence.cached or 0,
        metrics=RequestMetrics(
            first.arrival_time, first.first_token_time, max(completion.last_token_time for completion in group)
        ),
    )
