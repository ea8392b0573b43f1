"""The adapter for POST /v1/responses. It writes a reply as output items, whole or as a stream of typed events."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from engine.frontend.events import PromptUpdate, Usage
from engine.server.http.sse import named_event
from engine.server.protocols.adapter import GenerationAdapter
from engine.server.protocols.blocks import Block, BlockBuilder, BlockEvent
from engine.server.protocols.openai.chat_request import translated_generation_request
from engine.server.protocols.responses import ids
from engine.server.protocols.responses.bodies import ResponsesBody
from engine.server.protocols.responses.request import FIELD_NAMES, earlier_items, input_items, to_chat_body
from engine.server.protocols.responses.store import ResponseStore, StoredResponse
from engine.server.protocols.served_model import ServedModel

Json = dict[str, Any]

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
# The events that carry a block's text have these names, followed by ".delta" or ".done".
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponsesAdapter(GenerationAdapter):
    def __init__(self, body: ResponsesBody, model: ServedModel, store: ResponseStore) -> None:
        model_name = model.resolve_name(body.model)
        earlier, items = earlier_items(body, store), input_items(body, store)
        self.request = translated_generation_request(to_chat_body(body, earlier, items), model, FIELD_NAMES)
        self._id = ids.new_response_id(store.id)
        self._store = store if body.store and store.max_bytes else None
        self._conversation = [*earlier, *items]
        self._blocks = BlockBuilder()
        self._num_events = 0

        params = self.request.engine_requests[0].params
        self._response: Json = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": model_name,
            "output": [],
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": self._store is not None,
            **_repeated_fields(body),
        }

    def write_response(self, updates: Sequence[PromptUpdate]) -> bytes:
        (update,) = updates
        self._blocks.add(update.choices[0].events)
        return self._finish(update.usage)

    def write_stream_events(self, updates: Sequence[PromptUpdate], *, is_last: bool) -> bytes:
        events: list[Json] = []
        if not self._num_events:
            for name in "response.created", "response.in_progress":
                events.append({"type": name, "response": dict(self._response)})
        for update in updates:
            for choice in update.choices:
                for block_event in self._blocks.add(choice.events):
                    events += self._events_of(block_event)
        if is_last:
            response = msgspec.Raw(self._finish(updates[-1].usage))
            events.append({"type": f"response.{self._response['status']}", "response": response})

        for event in events:
            event["sequence_number"] = self._num_events
            self._num_events += 1
        return b"".join(map(named_event, events))

    def _finish(self, usage: Usage) -> bytes:
        """Returns the JSON of the finished response. It is stored first, so that the client can refer to it at once."""
        output = [self._item(block, is_done=True) for block in self._blocks.blocks]
        self._response |= {"output": output, "usage": _usage_json(usage)}
        if self._blocks.blocks[-1].is_cut_short:
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        response = msgspec.json.encode(self._response)
        if self._store:
            stored = StoredResponse(response, msgspec.json.encode([*self._conversation, *output]))
            if not self._store.add(self._id, stored):
                return msgspec.json.encode(self._response | {"store": False})
        return response

    def _events_of(self, event: BlockEvent) -> list[Json]:
        block = event.block
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        has_content_part = block.kind != "call"
        if has_content_part:
            place["content_index"] = 0
        text_fields = {**place, "logprobs": []} if block.kind == "text" else place

        if event.kind == "delta":
            return [{"type": f"{_TEXT_EVENTS[block.kind]}.delta", **text_fields, "delta": event.text}]

        is_done = event.kind == "stop"
        stage = "done" if is_done else "added"
        item = self._item(block, is_done=is_done)
        item_event = {"type": f"response.output_item.{stage}", "output_index": block.index, "item": item}
        part_events = []
        if has_content_part:
            part = _content_part(block, block.text if is_done else "")
            part_events.append({"type": f"response.content_part.{stage}", **place, "part": part})
        if not is_done:
            return [item_event, *part_events]
        whole_text = {"text": block.text} if has_content_part else {"name": block.name, "arguments": block.text}
        return [{"type": f"{_TEXT_EVENTS[block.kind]}.done", **text_fields, **whole_text}, *part_events, item_event]

    def _item(self, block: Block, *, is_done: bool) -> Json:
        status = "in_progress"
        if is_done:
            status = "incomplete" if block.is_cut_short else "completed"
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            arguments = block.text if is_done else ""
            return {
                **item,
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": arguments,
            }
        content = [_content_part(block, block.text)] if is_done else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        return ids.item_id(_ID_PREFIXES[block.kind], self._id, block.index)


def _repeated_fields(body: ResponsesBody) -> Json:
    """Returns the fields in which a response repeats its request."""
    text_format = body.text.format if body.text else None
    return {
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "max_output_tokens": body.max_output_tokens,
        "tools": body.tools,
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": text_format or {"type": "text"}},
        "reasoning": {"effort": body.reasoning.effort if body.reasoning else None, "summary": None},
        "truncation": "disabled",
        "metadata": body.metadata,
    }


def _content_part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _usage_json(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
