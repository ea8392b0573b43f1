"""Translates OpenAI's `reasoning_effort` into what a model has: variables of its chat template, and a token budget."""

from typing import Any, NamedTuple

from engine.config.field_errors import FieldError
from engine.frontend.chat_template import ChatTemplate

# The most tokens of reasoning content, for a template that has no levels of its own. None is no limit.
_BUDGET_OF_EFFORT = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192, "high": None, "xhigh": None, "max": None}
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class ReasoningSettings(NamedTuple):
    variables: dict[str, Any]
    token_budget: int | None


def thinking_switches(template: ChatTemplate, *, on: bool) -> dict[str, Any]:
    """Returns the variables with which this template switches reasoning on or off. It may have none."""
    return {name: on for name in _THINKING_SWITCHES if template.reads(name)}


def reasoning_settings(effort: str | None, template: ChatTemplate, *, model_reasons: bool) -> ReasoningSettings:
    if effort is None or (effort == "none" and not model_reasons):
        return ReasoningSettings({}, None)
    variables = thinking_switches(template, on=effort != "none")
    if template.reads("reasoning_effort"):
        return ReasoningSettings({**variables, "reasoning_effort": effort}, 0 if effort == "none" else None)
    if not model_reasons:
        message = "this model does not reason, and its chat template does not read reasoning_effort; leave it out"
        raise FieldError(message, "reasoning_effort")
    if effort not in _BUDGET_OF_EFFORT:
        message = f"reasoning_effort is {effort!r:.80}; expected one of {', '.join(_BUDGET_OF_EFFORT)}"
        raise FieldError(message, "reasoning_effort")
    return ReasoningSettings(variables, _BUDGET_OF_EFFORT[effort])
