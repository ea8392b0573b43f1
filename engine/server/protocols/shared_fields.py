"""The fields that the Responses API and Anthropic's API take in the same form as a chat does."""

from typing import Any

from msgspec import field

from engine.server.protocols.openai.bodies import Body, Int64


class SharedFields(Body, kw_only=True):
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None

    # These are vLLM's extensions, apart from `top_k` in Anthropic's API.
    top_k: Int64 | None = None
    min_p: float | None = None
    seed: Int64 | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    priority: Int64 = 0
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    thinking_token_budget: Int64 | None = None


def shared_fields(body: SharedFields) -> dict[str, Any]:
    """Returns the body's values of these fields, as arguments for ChatBody."""
    return {name: getattr(body, name) for name in SharedFields.__struct_fields__}
