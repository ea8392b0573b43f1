"""The output events from which every HTTP API writes its responses. They belong to no protocol."""

from dataclasses import dataclass
from typing import Literal

from engine.frontend.outputs import Logprobs, PromptInfo


@dataclass(slots=True)
class ReasoningDelta:
    """More reasoning content, without the tags around it."""

    text: str


@dataclass(slots=True)
class TextDelta:
    """More of the answer."""

    text: str


@dataclass(slots=True)
class ToolCallDelta:
    """The start of a tool call, or more of its arguments."""

    index: int  # counts the calls within one reply
    call_id: str | None  # only a call's first delta has an id and a name
    name: str | None
    arguments: str  # a piece of JSON text


@dataclass(slots=True)
class Finish:
    """The end of a choice. It is the choice's last event."""

    reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None  # the stop string or stop token id that ended the choice, if one did


OutputEvent = ReasoningDelta | TextDelta | ToolCallDelta | Finish


@dataclass(slots=True)
class Usage:
    """The tokens of one HTTP request so far, over all of its prompts and choices."""

    prompt_tokens: int
    cached_tokens: int  # the prompt tokens that were found in the prefix cache
    completion_tokens: int
    reasoning_tokens: int = 0  # those of `completion_tokens` that are reasoning content, in the choices that have ended


@dataclass(slots=True)
class ChoiceUpdate:
    """Some new tokens of one choice, and the events that they complete.

    A choice is one completion of one prompt. `events` may be empty, because text is held back for as long as it could
    still become a tag or a stop string.
    """

    index: int  # counts the choices of all of the request's prompts
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    events: list[OutputEvent]

    @property
    def finish(self) -> Finish | None:
        if self.events and isinstance(self.events[-1], Finish):
            return self.events[-1]
        return None


@dataclass(slots=True)
class PromptUpdate:
    """What is new for one of an HTTP request's prompts."""

    prompt_index: int
    prompt_info: PromptInfo | None  # only a prompt's first update has it
    choices: list[ChoiceUpdate]
    usage: Usage  # up to and including this update
