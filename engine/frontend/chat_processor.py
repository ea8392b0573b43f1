"""Turns a conversation with tools into an EngineRequest, and says how to parse the reply. It belongs to no protocol."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from engine.config import EngineError, SamplingParams
from engine.config.field_errors import FieldError, errors_for_field
from engine.frontend.chat_template import Message
from engine.frontend.control_tokens import ChatPrompt
from engine.frontend.grammar import Grammar
from engine.frontend.input_processor import InputProcessor
from engine.frontend.markers import THINK
from engine.frontend.output_processor import EngineRequest
from engine.frontend.tool_parsers.hermes import HERMES
from engine.frontend.tool_parsers.llama3_json import LLAMA3_JSON
from engine.frontend.tool_parsers.plain_messages import tools_as_plain_messages
from engine.frontend.tool_parsers.reply_parser import ReasoningState, ReplyFormat
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat
from engine.frontend.tool_parsers.tool_choice import Function, ToolChoice, reply_grammar


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """All that goes into a chat's prompt."""

    messages: Sequence[Message]  # as chat templates take them, each with a string as its `content`
    tools: Sequence[Function] = ()
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool | None = None  # None leaves it to `chat_template_kwargs`, or else means True
    continue_final_message: bool = False
    reasoning_effort: str | None = None


@dataclass(frozen=True)
class ChatProcessor:
    input_processor: InputProcessor
    tool_format: ToolCallFormat | None  # None if neither a flag nor the chat template has named a known format
    parses_reasoning: bool

    def create_request(
        self,
        conversation: Conversation,
        params: SamplingParams,
        tool_choice: ToolChoice,
        content_grammar: Grammar | None,
        *,
        add_special_tokens: bool,
    ) -> tuple[EngineRequest, ReplyFormat]:
        """Returns the request for the next reply, and the format in which to parse that reply.

        `content_grammar` constrains the answer only, and not the reasoning content or the tool calls.
        """
        prompt = self.render(conversation)
        with errors_for_field("messages"):
            request = self.input_processor.text(prompt, params, add_special_tokens=add_special_tokens)
        reply_format = ReplyFormat(
            tool_format=self._choose_tool_format(tool_choice),
            reasoning_state=self._reasoning_state(conversation, prompt.text),
            tools=frozenset(function["name"] for function in tool_choice.functions),
            structured=content_grammar is not None,
            calls_only=tool_choice.required,
        )
        if content_grammar or tool_choice.needs_grammar:
            request = replace(request, grammar=self._reply_grammar(reply_format, tool_choice, content_grammar))
        return request, reply_format

    def render(self, conversation: Conversation) -> ChatPrompt:
        """Returns the conversation's prompt. Only the template's own control tokens will count as such."""
        variables = self._template_variables(conversation)
        with errors_for_field("messages"):
            template = self.input_processor.chat_template
            messages = conversation.messages
            if "developer" not in template.source(tools=bool(conversation.tools)):
                messages = [_developer_as_system(message) for message in messages]

            escaped = self.input_processor.control_tokens.escape(messages, variables)
            messages = escaped.messages
            if not template.reads("tools"):
                # This comes after escaping, so the tags that it adds count as the template's own.
                functions = []
                if conversation.tools:
                    functions = [tool["function"] for tool in escaped.variables["tools"]]
                messages = tools_as_plain_messages(messages, functions, self.tool_format or HERMES)

            if not conversation.continue_final_message:
                return escaped.prompt(template.render(messages, escaped.variables))
            if conversation.add_generation_prompt:
                message = "continue_final_message and add_generation_prompt are both true; set only one of them"
                raise FieldError(message, "continue_final_message")
            return escaped.prompt(self._render_with_final_message_open(messages, escaped.variables))

    def _template_variables(self, conversation: Conversation) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        effort = conversation.reasoning_effort
        effort_is_moot = effort == "none" and not self.parses_reasoning  # the model does not reason in any case
        if effort is not None and not effort_is_moot:
            with errors_for_field("reasoning_effort"):
                if not self.input_processor.chat_template.reads("reasoning_effort"):
                    raise EngineError(
                        "this model's chat template does not read reasoning_effort; "
                        "set the variables that it does read in chat_template_kwargs"
                    )
            variables["reasoning_effort"] = effort
        variables.update(conversation.chat_template_kwargs)
        if conversation.add_generation_prompt is not None:
            variables["add_generation_prompt"] = conversation.add_generation_prompt
        if conversation.tools:
            variables["tools"] = [{"type": "function", "function": function} for function in conversation.tools]
        return variables

    def _render_with_final_message_open(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Returns the rendered text up to the end of the last message, without what the template puts after it."""
        end_marker = secrets.token_hex(16)
        marked_message = {**messages[-1], "content": messages[-1]["content"] + end_marker}
        rendered = self.input_processor.chat_template.render(
            [*messages[:-1], marked_message], {**variables, "add_generation_prompt": False}
        )
        text, found, _ = rendered.rpartition(end_marker)
        if not found:
            raise EngineError("the chat template leaves the last message out, so it cannot be continued")
        return text

    def _choose_tool_format(self, tool_choice: ToolChoice) -> ToolCallFormat:
        if self.tool_format:
            return self.tool_format
        if not tool_choice.functions or not self.input_processor.chat_template.reads("tools"):
            return HERMES  # `render` has taught the model this format, if there are tools
        if tool_choice.required:
            return LLAMA3_JSON  # the template's format is unknown, but a grammar will force the call into this one
        raise FieldError(
            "this model's chat template writes tool calls in a form that the server does not know; "
            "use a tool_choice that requires a call, or start the server with --tool-call-parser",
            "tool_choice",
        )

    def _reasoning_state(self, conversation: Conversation, prompt: str) -> ReasoningState:
        prompt = prompt.rstrip()
        if not self.parses_reasoning or prompt.endswith(THINK.close):
            return "none"
        if conversation.continue_final_message:
            reply_so_far = conversation.messages[-1]["content"]
            if THINK.open in reply_so_far and THINK.close not in reply_so_far:
                return "open"
            return "none"
        if prompt.endswith(THINK.open):
            return "open"
        return "possible"

    def _reply_grammar(
        self, reply_format: ReplyFormat, tool_choice: ToolChoice, content_grammar: Grammar | None
    ) -> Grammar:
        field_name = "tools"
        content_lark = None
        if content_grammar:
            content_lark = content_grammar.lark
            if not tool_choice.required:  # a reply that must be a tool call has no content
                field_name = content_grammar.field
        with errors_for_field(field_name):
            think_token = self.input_processor.require_tokenizer(field_name).token_id(THINK.open)
            return Grammar(reply_grammar(reply_format, tool_choice, content_lark, think_token), field_name)


def _developer_as_system(message: Message) -> Message:
    if message["role"] == "developer":
        return {**message, "role": "system"}
    return message
