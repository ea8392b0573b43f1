"""Rearranges a conversation whose order of roles its chat template would refuse, or would render with a message lost.

Agents send such conversations all the time: a system message after the first turn, or a user's message straight after
a tool's result. A conversation that the template renders in full is never changed.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby, pairwise

from engine.config import EngineError
from engine.frontend.chat_template import Message
from engine.frontend.messages import tool_call
from engine.frontend.tool_parsers.template_support import PROBED_FUNCTION

_SYSTEM_ROLES = ("system", "developer")
_FILLER_ANSWER = "Done."  # some of the templates that need an answer refuse an empty one


class MessageOrder:
    """Learns what one template accepts by rendering small conversations, each only once a request depends on it."""

    def __init__(self, render: Callable[[Sequence[Message]], str]) -> None:
        self._render = render

    def fit(self, messages: Sequence[Message]) -> list[Message]:
        fitted = list(messages)
        if any(message["role"] in _SYSTEM_ROLES for message in fitted[1:]) and self._needs_system_message_first:
            fitted = _with_one_system_message(fitted)
        if _has_neighbours(fitted, "tool", "user") and self._needs_answer_after_result:
            fitted = _with_answers_after_results(fitted)
        if _has_neighbours(fitted, "user", "user") and self._needs_alternating_roles:
            fitted = _with_user_messages_joined(fitted)
        if fitted[0]["role"] == "system" and fitted[-1]["role"] != "user" and self._writes_system_only_in_last_message:
            fitted = _with_system_in_last_user_message(fitted)
        return fitted

    @cached_property
    def _needs_system_message_first(self) -> bool:
        system_first = _probes("system", "user", "assistant", "user")
        system_later_too = _probes("system", "user", "assistant", "system", "user")
        return self._keeps_all(system_first) and not self._keeps_all(system_later_too)

    @cached_property
    def _needs_answer_after_result(self) -> bool:
        question, answer, follow_up = _probes("user", "assistant", "user")
        call = {"role": "assistant", "content": "", "tool_calls": [tool_call("probe0000", PROBED_FUNCTION["name"], {})]}
        called = [question, call, {"role": "tool", "tool_call_id": "probe0000", "content": "probed_result"}]
        return self._keeps_all([*called, answer, follow_up]) and not self._keeps_all([*called, follow_up])

    @cached_property
    def _needs_alternating_roles(self) -> bool:
        return self._keeps_all(_probes("user")) and not self._keeps_all(_probes("user", "user"))

    @cached_property
    def _writes_system_only_in_last_message(self) -> bool:
        """Mistral 7B's and Nemo's templates lose the system message unless the last message is the user's."""
        system, question, answer = _probes("system", "user", "assistant")
        works_otherwise = self._keeps_all([system, question]) and self._keeps_all([question, answer])
        return works_otherwise and not self._keeps_all([system, question, answer])

    def _keeps_all(self, messages: Sequence[Message]) -> bool:
        """Returns whether the template renders the conversation, with the content of every message."""
        try:
            prompt = self._render(messages)
        except EngineError:
            return False
        return all(message["content"] in prompt for message in messages)


def _probes(*roles: str) -> list[Message]:
    return [{"role": role, "content": f"probed_message_{index}"} for index, role in enumerate(roles)]


def _has_neighbours(messages: Sequence[Message], first_role: str, second_role: str) -> bool:
    return (first_role, second_role) in pairwise(message["role"] for message in messages)


def _joined(*messages: Message) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])


def _with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    system_messages = [message for message in messages if message["role"] in _SYSTEM_ROLES]
    others = [message for message in messages if message["role"] not in _SYSTEM_ROLES]
    return [{**system_messages[0], "role": "system", "content": _joined(*system_messages)}, *others]


def _with_answers_after_results(messages: Sequence[Message]) -> list[Message]:
    fitted: list[Message] = []
    for message in messages:
        if fitted and fitted[-1]["role"] == "tool" and message["role"] == "user":
            fitted.append({"role": "assistant", "content": _FILLER_ANSWER})
        fitted.append(message)
    return fitted


def _with_user_messages_joined(messages: Sequence[Message]) -> list[Message]:
    fitted: list[Message] = []
    for role, neighbours in groupby(messages, lambda message: message["role"]):
        run = list(neighbours)
        if role == "user":
            run = [{**run[0], "content": _joined(*run)}]
        fitted += run
    return fitted


def _with_system_in_last_user_message(messages: Sequence[Message]) -> list[Message]:
    """The system message goes where the template wrote it while that user's message was the last of all."""
    system, *others = messages
    for index in reversed(range(len(others))):
        if others[index]["role"] == "user":
            others[index] = {**others[index], "content": _joined(system, others[index])}
            return others
    return list(messages)
