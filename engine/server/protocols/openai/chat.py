"""The adapter for /v1/chat/completions."""

from engine.frontend.events import ChoiceUpdate, ReasoningDelta, TextDelta, ToolCallDelta
from engine.frontend.output_processor import EngineRequest
from engine.frontend.outputs import PromptInfo
from engine.frontend.tokenizer import Tokenizer
from engine.server.protocols.openai.base_adapter import Json, OpenAIAdapter, check_prompt_logprobs_size
from engine.server.protocols.openai.bodies import ChatBody
from engine.server.protocols.openai.chat_request import to_generation_request
from engine.server.protocols.openai.conversation import to_conversation
from engine.server.protocols.openai.logprobs import chat_logprobs, prompt_logprobs
from engine.server.protocols.served_model import ServedModel


class ChatAdapter(OpenAIAdapter):
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel, request_id: str) -> None:
        super().__init__(body, model, request_id)
        self._body = body
        self._tokenizer = model.input_processor.tokenizer

        self.request = to_generation_request(body, model)
        check_prompt_logprobs_size(self.request.engine_requests, copies=1, field="prompt_logprobs")

        self._echo = ""
        if body.echo and body.messages[-1].role == "assistant":
            self._echo = to_conversation(body, tools=[]).messages[-1]["content"]

    def create_choice_writer(self, engine_request: EngineRequest, prompt_info: PromptInfo) -> "_ChatChoiceWriter":
        return _ChatChoiceWriter(self._body, self._tokenizer, self._echo)

    def prompt_fields(self, prompt_info: PromptInfo) -> Json:
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = self.request.engine_requests[0].prompt
        if prompt_info.logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(self._tokenizer, prompt_info.logprobs)
        return fields


class _ChatChoiceWriter:
    def __init__(self, body: ChatBody, tokenizer: Tokenizer | None, echo: str) -> None:
        """`echo` is text with which the content begins."""
        self._body = body
        self._tokenizer = tokenizer
        self._echo = echo
        self._has_sent_role = False

    def whole(self, update: ChoiceUpdate) -> Json:
        fields = _message_fields(update)
        for call in fields.get("tool_calls", ()):
            del call["index"]  # only the calls in a stream have one
        content = self._echo + fields.get("content", "")
        message = {"role": "assistant", **fields, "content": content, "refusal": None}
        if fields and not content:  # the reply has only reasoning content or tool calls
            message["content"] = None
        return {"message": message, **self._token_fields(update), **_finish_fields(update)}

    def chunks(self, update: ChoiceUpdate) -> list[Json]:
        empty_chunk: Json = {"delta": {}, "logprobs": None, "finish_reason": None}
        chunks = []
        if not self._has_sent_role:
            self._has_sent_role = True
            chunks.append(empty_chunk | {"delta": {"role": "assistant", "content": self._echo}})
        delta = _message_fields(update)
        token_fields = self._token_fields(update)
        if delta or any(token_fields.values()):
            chunks.append(empty_chunk | {"delta": delta} | token_fields)
        if update.finish:
            chunks.append(empty_chunk | _finish_fields(update))
        return chunks

    def _token_fields(self, update: ChoiceUpdate) -> Json:
        fields: Json = {"logprobs": None}
        if update.logprobs is not None:
            num_top = self._body.top_logprobs
            fields["logprobs"] = chat_logprobs(self._tokenizer, update.token_ids, update.logprobs, num_top)
        if self._body.return_token_ids:
            fields["token_ids"] = update.token_ids
        return fields


def _message_fields(update: ChoiceUpdate) -> Json:
    """Returns those of `reasoning_content`, `content` and `tool_calls` for which the update has events."""
    fields: Json = {}
    for event in update.events:
        match event:
            case TextDelta():
                fields["content"] = fields.get("content", "") + event.text
            case ReasoningDelta():
                fields["reasoning_content"] = fields.get("reasoning_content", "") + event.text
            case ToolCallDelta():
                fields.setdefault("tool_calls", []).append(_tool_call_json(event))
    return fields


def _tool_call_json(call: ToolCallDelta) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.call_id, "type": "function", "function": function}


def _finish_fields(update: ChoiceUpdate) -> Json:
    finish = update.finish
    assert finish
    return {"finish_reason": finish.reason, "stop_reason": finish.stop_reason}
