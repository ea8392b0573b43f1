"""What the responses of /v1/chat/completions and /v1/completions share: the envelope around `choices`."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import msgspec

from engine.frontend.events import ChoiceUpdate, PromptUpdate, Usage
from engine.frontend.output_processor import EngineRequest
from engine.frontend.outputs import PromptInfo
from engine.server.http.errors import ApiError
from engine.server.http.sse import DONE, event
from engine.server.protocols.adapter import GenerationAdapter
from engine.server.protocols.openai.bodies import GenerationBody, StreamOptions
from engine.server.protocols.served_model import ServedModel
from engine.server.settings import MAX_BUFFERED_ENTRIES

Json = dict[str, Any]


class ChoiceWriter(Protocol):
    """Writes one entry of `choices`, less its `index`. Only one of the two methods is used for a request."""

    def whole(self, update: ChoiceUpdate) -> Json:
        """Returns the entry for a response that is not streamed."""

    def chunks(self, update: ChoiceUpdate) -> list[Json]:
        """Returns the entry of each chunk that the next update of a stream gives rise to."""


class OpenAIAdapter(GenerationAdapter):
    id_prefix: ClassVar[str]
    response_object: ClassVar[str]  # the `object` field of a whole response
    chunk_object: ClassVar[str]  # the `object` field of a chunk of a stream

    def __init__(self, body: GenerationBody, model: ServedModel, request_id: str) -> None:
        self._stream_options = body.stream_options or StreamOptions()
        self._common_fields = {
            "id": self.id_prefix + request_id,
            "created": int(time.time()),
            "model": model.resolve_name(body.model),
        }
        self._prompt_infos: dict[int, PromptInfo] = {}  # by the index of the prompt
        self._choice_writers: dict[int, ChoiceWriter] = {}  # by the index of the choice

    @abstractmethod
    def create_choice_writer(self, engine_request: EngineRequest, prompt_info: PromptInfo) -> ChoiceWriter: ...

    def prompt_fields(self, prompt_info: PromptInfo) -> Json:
        """Returns any fields about the prompt that go at the top level of the response, or of its first chunk."""
        return {}

    def write_response(self, updates: Sequence[PromptUpdate]) -> bytes:
        choices = []
        for update in updates:
            for choice in update.choices:
                choices.append({"index": choice.index, **self._choice_writer(update, choice).whole(choice)})
        response = {
            **self._common_fields,
            "object": self.response_object,
            "choices": choices,
            "usage": _usage_json(updates[-1].usage),
            **self.prompt_fields(self._prompt_infos[0]),
        }
        return msgspec.json.encode(response)

    def write_stream_events(self, updates: Sequence[PromptUpdate], *, is_last: bool) -> bytes:
        chunks: list[Json] = []
        for update in updates:
            chunks += self._chunks_of(update)
        if is_last and self._stream_options.include_usage:
            chunks.append(self._chunk([], updates[-1].usage))
        events = [event(msgspec.json.encode(chunk)) for chunk in chunks]
        if is_last:
            events.append(DONE)
        return b"".join(events)

    def _chunks_of(self, update: PromptUpdate) -> list[Json]:
        usage = update.usage if self._stream_options.continuous_usage_stats else None
        chunks = []
        for choice in update.choices:
            for entry in self._choice_writer(update, choice).chunks(choice):
                chunks.append(self._chunk([{"index": choice.index, **entry}], usage))
        if update.prompt_info and chunks:
            chunks[0].update(self.prompt_fields(update.prompt_info))
        return chunks

    def _chunk(self, choices: list[Json], usage: Usage | None) -> Json:
        chunk: Json = {**self._common_fields, "object": self.chunk_object, "choices": choices}
        if self._stream_options.include_usage:
            chunk["usage"] = _usage_json(usage) if usage else None
        return chunk

    def _choice_writer(self, update: PromptUpdate, choice: ChoiceUpdate) -> ChoiceWriter:
        if update.prompt_info:
            self._prompt_infos[update.prompt_index] = update.prompt_info
        if choice.index not in self._choice_writers:
            engine_request = self.request.engine_requests[update.prompt_index]
            prompt_info = self._prompt_infos[update.prompt_index]
            self._choice_writers[choice.index] = self.create_choice_writer(engine_request, prompt_info)
        return self._choice_writers[choice.index]


def check_prompt_logprobs_size(engine_requests: Sequence[EngineRequest], *, copies: int, field: str) -> None:
    """Refuses a request whose response would hold too many prompt logprobs, in `copies` copies.

    A prompt's logprobs arrive all at once, so their number is limited before any is computed.
    """
    num_top = engine_requests[0].params.prompt_logprobs
    if num_top is None:
        return
    num_prompt_tokens = sum(len(request.prompt) for request in engine_requests)
    count = copies * (num_top + 1) * num_prompt_tokens
    if count > MAX_BUFFERED_ENTRIES:
        message = f"the prompts would have {count} logprobs, and the limit is {MAX_BUFFERED_ENTRIES}"
        raise ApiError(400, message, param=field, code="response_too_large")


def _usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
