"""The adapter for POST /v1/messages. It writes a reply as content blocks, whole or as a stream of typed events."""

import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec

from engine.frontend.events import PromptUpdate, Usage
from engine.server.http.sse import named_event
from engine.server.protocols.adapter import GenerationAdapter
from engine.server.protocols.anthropic.bodies import MessagesBody
from engine.server.protocols.anthropic.request import FIELD_NAMES, to_chat_body, wants_thinking
from engine.server.protocols.blocks import Block, BlockBuilder, BlockEvent
from engine.server.protocols.openai.chat_request import translated_generation_request
from engine.server.protocols.served_model import ServedModel

Json = dict[str, Any]

# For each kind of block, the type of its deltas and the field that holds their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesAdapter(GenerationAdapter):
    def __init__(self, body: MessagesBody, model: ServedModel, request_id: str) -> None:
        self._message: Json = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "model": model.resolve_name(body.model),
        }
        chat_body = msgspec.structs.replace(
            to_chat_body(body, model), max_tokens=body.max_tokens, stop=body.stop_sequences
        )
        self.request = translated_generation_request(chat_body, model, FIELD_NAMES)
        self._context_limits_output = (
            len(self.request.engine_requests[0].prompt) + body.max_tokens > model.input_processor.max_model_len
        )
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        # A client that has not asked for thinking expects the answer in the first block.
        self._blocks = BlockBuilder(with_reasoning=wants_thinking(body))
        self._has_started = False

    def write_response(self, updates: Sequence[PromptUpdate]) -> bytes:
        (update,) = updates
        self._blocks.add(update.choices[0].events)
        content = [self._whole_block(block) for block in self._blocks.blocks]
        message = {**self._message, "content": content, **self._stop_fields(), "usage": _usage_json(update.usage)}
        return msgspec.json.encode(message)

    def write_stream_events(self, updates: Sequence[PromptUpdate], *, is_last: bool) -> bytes:
        events: list[Json] = []
        if not self._has_started:
            self._has_started = True
            empty: Json = {
                "content": [],
                "stop_reason": None,
                "stop_sequence": None,
                "usage": _usage_json(updates[0].usage),
            }
            events.append({"type": "message_start", "message": self._message | empty})
        for update in updates:
            for choice in update.choices:
                for block_event in self._blocks.add(choice.events):
                    events += self._events_of(block_event)
        if is_last:
            usage = _usage_json(updates[-1].usage)
            events.append({"type": "message_delta", "delta": self._stop_fields(), "usage": usage})
            events.append({"type": "message_stop"})
        return b"".join(map(named_event, events))

    def _events_of(self, event: BlockEvent) -> list[Json]:
        block = event.block
        if event.kind == "start":
            return [{"type": "content_block_start", "index": block.index, "content_block": _empty_block(block)}]
        if event.kind == "delta":
            if block.kind == "reasoning" and self._omits_thinking:
                return []
            delta_type, text_field = _DELTAS[block.kind]
            return [_delta_event(block, {"type": delta_type, text_field: event.text})]
        events = []
        if block.kind == "reasoning":
            events.append(_delta_event(block, {"type": "signature_delta", "signature": _signature(block)}))
        return [*events, {"type": "content_block_stop", "index": block.index}]

    def _whole_block(self, block: Block) -> Json:
        if block.kind == "text":
            return _empty_block(block) | {"text": block.text}
        if block.kind == "reasoning":
            thinking = "" if self._omits_thinking else block.text
            return _empty_block(block) | {"thinking": thinking, "signature": _signature(block)}
        try:
            return _empty_block(block) | {"input": msgspec.json.decode(block.text)}
        except (ValueError, RecursionError):
            if block is self._blocks.blocks[-1] and self._stop_fields()["stop_reason"] != "tool_use":
                return _empty_block(block)  # the stop reason tells the client that the call was cut short
            # The model has written bad JSON. With an empty input, the client would run the tool with its defaults.
            return _empty_block(block) | {"input": {"INVALID_JSON": block.text}}

    def _stop_fields(self) -> Json:
        finish = self._blocks.finish
        assert finish, "the reply has ended"
        if finish.reason == "length":
            reason = "model_context_window_exceeded" if self._context_limits_output else "max_tokens"
        elif finish.reason == "tool_calls":
            reason = "tool_use"
        elif isinstance(finish.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_reason}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def _empty_block(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": ""}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}


def _delta_event(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _signature(block: Block) -> str:
    """Clients send a thinking block back only if it has a signature. The server does not check it."""
    return hashlib.sha256(block.text.encode()).hexdigest()


def _usage_json(usage: Usage) -> Json:
    """In Anthropic's API, `input_tokens` does not include the tokens that were found in the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
