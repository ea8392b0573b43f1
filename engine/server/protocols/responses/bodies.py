"""The request body of POST /v1/responses. The structs' names appear in /openapi.json."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from engine.server import settings as limits
from engine.server.protocols.openai.bodies import (
    IGNORED_FIELDS,
    FunctionName,
    JsonSchema,
    NonNegativeInt64,
    Part,
    StrictStruct,
)
from engine.server.protocols.shared_fields import SharedFields

# An input item stays JSON until its `type` has been read, since that may be left out. A response's output items are
# input items too, so the structs for items accept unknown fields.
Item = dict[str, Any]


class MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]


class FunctionCallItem(Struct):
    call_id: str
    name: str
    arguments: str


class FunctionCallOutputItem(Struct):
    call_id: str
    output: str | list[Part]


class ReasoningItem(Struct):
    content: list[Part] | None = None  # a summary is not what the model wrote, so it stays out of the prompt


class ItemReference(Struct):
    id: str


class ResponsesTool(Struct, kw_only=True):
    type: str
    name: FunctionName | None = None
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool | None = None


class ResponsesNamedChoice(StrictStruct, tag="function"):
    name: FunctionName


class ResponsesAllowedChoice(StrictStruct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[ResponsesNamedChoice]


class TextFormat(StrictStruct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: JsonSchema | None = None
    strict: bool | None = None


class TextOptions(StrictStruct):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(StrictStruct):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    # The reasoning content is returned in full, so no summary is made.
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None


class ResponsesBody(SharedFields, kw_only=True):
    # `max_tool_calls` limits only OpenAI's built-in tools, and `stream_options` only pads the events.
    ignored_fields: ClassVar[frozenset[str]] = IGNORED_FIELDS - {"store"} | {"max_tool_calls", "stream_options"}
    no_op_values: ClassVar[dict[str, object]] = {"background": False, "top_logprobs": 0}

    input: str | list[Item] = field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: NonNegativeInt64 | None = None
    tools: Annotated[list[ResponsesTool], Meta(max_length=limits.MAX_TOOLS)] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ResponsesNamedChoice | ResponsesAllowedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    # Reasoning content is returned as plain text, which a client can send back just as it would the encrypted form.
    include: list[Literal["reasoning.encrypted_content"]] = field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"  # a prompt that is too long is refused with either value
