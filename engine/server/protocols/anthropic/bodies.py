"""The request bodies of /v1/messages and /v1/messages/count_tokens. The structs' names appear in /openapi.json."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from engine.server import settings as limits
from engine.server.protocols.openai.bodies import FunctionName, JsonSchema, NonNegativeInt64, StopString, StrictStruct
from engine.server.protocols.shared_fields import SharedFields


# Clients add `cache_control` to blocks and tools, and send a reply back with all of its fields. So the structs for
# those accept unknown fields. A block has the fields of every type, so that an error can name a type that is unknown.
class ContentBlock(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    source: Any = None  # of an image block
    # These belong to a tool_use block.
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    # These belong to a tool_result block.
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | None" = None
    is_error: bool | None = None


class AnthropicMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class AnthropicTool(Struct):
    name: FunctionName
    type: str | None = None
    description: str | None = None
    input_schema: JsonSchema | None = None
    strict: bool | None = None


class AnthropicToolChoice(StrictStruct):
    type: Literal["auto", "any", "tool", "none"]
    name: FunctionName | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(StrictStruct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: NonNegativeInt64 | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(StrictStruct):
    type: Literal["json_schema"]
    schema: JsonSchema


class OutputConfig(StrictStruct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountTokensBody(SharedFields, kw_only=True):
    # These concern billing, routing and caching on Anthropic's own service.
    ignored_fields: ClassVar[frozenset[str]] = frozenset(
        {"cache_control", "diagnostics", "inference_geo", "metadata", "service_tier", "speed"}
        | {"user_profile_id", "workspace_id"}
    )
    no_op_values: ClassVar[dict[str, object]] = {
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "mcp_servers": [],
    }

    messages: Annotated[list[AnthropicMessage], Meta(min_length=1)]
    system: str | list[ContentBlock] = ""
    tools: Annotated[list[AnthropicTool], Meta(max_length=limits.MAX_TOOLS)] = field(default_factory=list)
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: NonNegativeInt64
    stop_sequences: Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)] = field(default_factory=list)
