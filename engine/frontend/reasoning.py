"""Follows a reply through its reasoning content while it is generated.

The engine core needs this for two rules: a stop string counts only in the answer, and reasoning content that has used
up its budget is closed. Splitting the finished text into its parts is the job of `tool_parsers/reply_parser.py`.
"""

from dataclasses import dataclass
from typing import Literal

from engine.frontend.markers import HARMONY_BODY, HARMONY_MESSAGE, Tags

# "none": the reply has no reasoning content.
# "possible": the reply may begin with the opening tag.
# "open": the prompt has written the opening tag already, so the reply begins within the reasoning content.
# "closed": the prompt ends with the closing tag, so the reply may begin with the line breaks that follow that tag.
ReasoningState = Literal["none", "possible", "open", "closed"]


@dataclass(frozen=True)
class ReasoningConfig:
    """How the reasoning content of one request's replies is marked, and how long it may be."""

    tags: Tags
    state: ReasoningState  # at the start of the reply
    token_budget: int | None = None
    closing_tokens: tuple[int, ...] = ()  # these are forced once the budget is used up


class ReasoningTracker:
    """The state of one reply. It holds only immutable values, so `copy.copy` gives an independent tracker."""

    def __init__(self, config: ReasoningConfig) -> None:
        self._config = config
        self._state = config.state
        self._held = ""  # the start of the reply, for as long as it could still become the opening tag
        self._tail = ""  # the end of the text so far, in which the tag that is awaited may have begun
        self.num_tokens = 0  # of reasoning content
        self._num_closing_tokens = 0  # how many of the config's have been forced

    @property
    def is_reasoning(self) -> bool:
        """Whether the reply is within its reasoning content, or within what may be the opening tag."""
        return self._state == "open" or bool(self._held.strip())

    @property
    def forced_token(self) -> int | None:
        """The token that must come next, if the budget is used up."""
        budget = self._config.token_budget
        if budget is None or self._state != "open" or self.num_tokens < budget:
            return None
        closing_tokens = self._config.closing_tokens
        return closing_tokens[self._num_closing_tokens % len(closing_tokens)]

    def push(self, token: int, text: str) -> tuple[str, str]:
        """Takes a token and its text. Returns what is now known to come before the answer, and what is part of it."""
        before_answer = ""
        if self._state == "open":
            self._num_closing_tokens += token == self.forced_token
            self.num_tokens += 1
        if self._state == "possible":
            before_answer, text = self._read_opening_tag(text)
        if self._state == "open":
            reasoning, text = self._read_to(self._config.tags.close, text, next_state="closed")
            before_answer += reasoning
        if self._state == "closed" and self._config.tags.close == HARMONY_MESSAGE.close:
            header, text = self._read_to(HARMONY_BODY, text, next_state="none")  # Harmony's next message has a header
            before_answer += header
        elif self._state == "closed":  # the line breaks after the closing tag are not part of the answer
            answer = text.lstrip("\n")
            before_answer += text[: len(text) - len(answer)]
            text = answer
            if answer:
                self._state = "none"
        return before_answer, text

    def flush(self) -> str:
        """Returns the text that is being held back, for a reply that has ended."""
        held, self._held = self._held, ""
        return held

    def _read_opening_tag(self, text: str) -> tuple[str, str]:
        """Returns the text up to the end of the opening tag, if the reply has one, and the text after that."""
        text = self.flush() + text
        stripped = text.lstrip()
        opening_tag = self._config.tags.open
        if stripped.startswith(opening_tag):
            self._state = "open"
            end = text.index(opening_tag) + len(opening_tag)
            return text[:end], text[end:]
        if opening_tag.startswith(stripped):
            self._held = text
            return "", ""
        self._state = "none"
        return "", text

    def _read_to(self, tag: str, text: str, *, next_state: ReasoningState) -> tuple[str, str]:
        """Returns the text up to the end of the tag, or all of it if there is none, and the text after that."""
        searched = self._tail + text
        start = searched.find(tag)
        if start < 0:
            self._tail = searched[-len(tag) :]
            return text, ""
        end = start + len(tag) - len(self._tail)
        self._state, self._tail = next_state, ""
        return text[:end], text[end:]
