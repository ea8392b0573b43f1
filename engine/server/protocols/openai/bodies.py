"""The request bodies, with OpenAI's fields and the extensions of vLLM and FastDeploy.

A top-level field whose value is null counts as left out. The structs' names appear in /openapi.json.
"""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from engine.config.sampling import MAX_LOGPROBS
from engine.server import settings as limits

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
NonNegativeInt64 = Annotated[int, Meta(ge=0, le=2**63 - 1)]
TopLogprobsCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARACTERS)]
FunctionName = Annotated[str, Meta(min_length=1, max_length=256)]
JsonSchema = dict[str, Any]


# These fields cannot change a result, so they are accepted with any value.
IGNORED_FIELDS = frozenset(
    {"user", "store", "service_tier", "safety_identifier", "prediction", "request_id"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "guided_decoding_backend"}
)

# These fields are not supported, but clients send them by default. Each is accepted with the value that does nothing.
NO_OP_VALUES: dict[str, object] = {
    "functions": [],
    "include_reasoning": True,
    "length_penalty": 1,
    "modalities": ["text"],
    "spaces_between_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
    "verbosity": "medium",
}


class StrictStruct(Struct, kw_only=True, forbid_unknown_fields=True):
    """A struct that refuses unknown fields, because ignoring one might change the result."""


class StreamOptions(StrictStruct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # it only pads the events, so it is accepted and unused


class NamedSchema(StrictStruct):
    name: str | None = None
    description: str | None = None
    schema: JsonSchema | None = None
    strict: bool | None = None


class ResponseFormat(StrictStruct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(StrictStruct):
    json: JsonSchema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None


class Body(StrictStruct, kw_only=True):
    """The base of every request body."""

    ignored_fields: ClassVar[frozenset[str]] = IGNORED_FIELDS
    no_op_values: ClassVar[dict[str, object]] = NO_OP_VALUES

    model: str | None = None


class GenerationBody(Body, kw_only=True):
    """The fields that /v1/chat/completions and /v1/completions share."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    echo: bool = False
    priority: Int64 = 0
    cache_salt: str | None = None

    # These become SamplingParams, which checks their ranges. None takes the default.
    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int64 | None = None
    min_p: float | None = None
    seed: Int64 | None = None
    max_tokens: NonNegativeInt64 | None = None
    max_completion_tokens: NonNegativeInt64 | None = None
    min_tokens: NonNegativeInt64 | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)] | None = None
    stop_token_ids: Annotated[list[NonNegativeInt64], Meta(max_length=limits.MAX_LISTED_TOKENS)] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[NonNegativeInt64, float], Meta(max_length=limits.MAX_LISTED_TOKENS)] | None = None
    prompt_logprobs: TopLogprobsCount | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    bad_words: Annotated[list[StopString], Meta(max_length=limits.MAX_BAD_WORDS)] | None = None
    truncate_prompt_tokens: Int64 | None = None
    thinking_token_budget: Int64 | None = None

    # These ask for structured output. The `guided_` names are vLLM's older ones.
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonSchema | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    best_of: NonNegativeInt64 | None = None  # only 1 and `n` are accepted
    metadata: dict[str, str] | None = None  # accepted and unused


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[str | NonNegativeInt64 | list[NonNegativeInt64]]
    logprobs: TopLogprobsCount | None = None
    add_special_tokens: bool = True


# Clients send a reply back with whatever their library has added to it, so the structs for messages and tools accept
# unknown fields.
class ImageSource(Struct):
    url: str


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageSource | str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | JsonSchema = ""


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
    # These two are declared so that any value but null is refused, and not silently dropped.
    audio: None = None
    function_call: None = None


class Function(Struct, omit_defaults=True):
    name: FunctionName
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool | None = None


class Tool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(StrictStruct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedChoice(StrictStruct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class NamedChoice(StrictStruct, tag="function"):
    function: Function


ToolChoiceField = Literal["none", "auto", "required"] | NamedChoice | AllowedChoice
Messages = Annotated[list[ChatMessage], Meta(min_length=1)]
Tools = Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)]


class ChatBody(GenerationBody, kw_only=True):
    messages: Messages
    tools: Tools = []
    tool_choice: ToolChoiceField = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopLogprobsCount = 0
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
    tokens: list[NonNegativeInt64]
