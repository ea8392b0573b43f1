"""The request bodies. Names are OpenAI's, then vLLM's and FastDeploy's. A null is a field left out."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from engine.config.sampling import MAX_LOGPROBS
from engine.server import settings as limits

Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Likeliest = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARACTERS)]
Name = Annotated[str, Meta(min_length=1, max_length=256)]
Schema = dict[str, Any]


class Closed(Struct, kw_only=True, forbid_unknown_fields=True):
    """An unknown field might have changed the result, so it is refused."""


class StreamOptions(Closed):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding only


class NamedSchema(Closed):
    name: str | None = None
    description: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class ResponseFormat(Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Closed):
    json: Schema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None


class Body(Closed, kw_only=True):
    model: str | None = None


class Generation(Body, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    echo: bool = False

    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: Integer | None = None
    min_p: float | None = None
    seed: Integer | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.MAX_STOP_STRINGS)] | None = None
    stop_token_ids: Annotated[list[Count], Meta(max_length=limits.MAX_LISTED_TOKENS)] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[Count, float], Meta(max_length=limits.MAX_LISTED_TOKENS)] | None = None
    prompt_logprobs: Likeliest | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    best_of: Count | None = None
    metadata: dict[str, str] | None = None


class CompletionBody(Generation, kw_only=True):
    prompt: str | list[str | Count | list[Count]]
    logprobs: Likeliest | None = None
    add_special_tokens: bool = True


# Clients send a reply back with whatever their library added to it, so these are open.
class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | Schema = ""


class ToolCall(Struct, kw_only=True):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class Function(Struct, omit_defaults=True):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Closed):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedChoice(Closed, tag="allowed_tools"):
    allowed_tools: AllowedTools


class NamedChoice(Closed, tag="function"):
    function: Function


Messages = Annotated[list[ChatMessage], Meta(min_length=1)]
Tools = Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)]


class ChatBody(Generation, kw_only=True):
    messages: Messages
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[Count]


# These cannot change a result.
IGNORED = frozenset(
    {"user", "store", "service_tier", "safety_identifier", "prediction", "request_id"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "guided_decoding_backend"}
)

# These are not supported, but clients send them with the value that asks for nothing.
NEUTRAL: dict[str, object] = {
    "bad_words": [],
    "functions": [],
    "include_reasoning": True,
    "length_penalty": 1,
    "modalities": ["text"],
    "priority": 0,
    "spaces_between_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
    "verbosity": "medium",
}
