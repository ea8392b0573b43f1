"""Turns a conversation with tools into an EngineRequest, and says how to parse the reply. It belongs to no protocol."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from engine.config import EngineError, SamplingParams
from engine.config.field_errors import FieldError, errors_for_field
from engine.frontend.chat_template import Message
from engine.frontend.control_tokens import ChatPrompt
from engine.frontend.grammar import Grammar
from engine.frontend.images.content import IMAGE_MARK, split_content, take_image_urls, takes_parts
from engine.frontend.images.prompts import IMAGE_TOKEN
from engine.frontend.input_processor import InputProcessor
from engine.frontend.markers import MISTRAL_THINK, THINK, Tags
from engine.frontend.message_order import MessageOrder
from engine.frontend.output_processor import EngineRequest
from engine.frontend.reasoning import ReasoningConfig, ReasoningState
from engine.frontend.reasoning_effort import ReasoningSettings, reasoning_settings
from engine.frontend.tool_parsers import choose_tool_format, harmony
from engine.frontend.tool_parsers.hermes import HERMES
from engine.frontend.tool_parsers.history import adapt_to_template, with_all_fields
from engine.frontend.tool_parsers.llama3_json import LLAMA3_JSON
from engine.frontend.tool_parsers.reply_parser import ReplyFormat
from engine.frontend.tool_parsers.template_support import PROBED_FUNCTION, TemplateSupport, probe_template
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
    reasoning_tags: Tags | None  # None if replies are not searched for reasoning content
    default_variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, unless a request sets them

    @classmethod
    def create(
        cls, input_processor: InputProcessor, tool_call_parser: str = "auto", reasoning_parser: str = "auto"
    ) -> "ChatProcessor":
        """Chooses the parsers of tool calls and reasoning content, by their flags or else from the chat template."""
        source = input_processor.template.source(tools=True) if input_processor.template else ""
        tool_format = choose_tool_format(tool_call_parser, source)
        if tool_format is harmony.HARMONY:  # its replies cannot be read at all without their channels
            return cls(input_processor, tool_format, harmony.ANALYSIS)
        tags = MISTRAL_THINK if MISTRAL_THINK.open in source else THINK
        template_has_tags = tags.open in source or tags.close in source
        parses_reasoning = template_has_tags if reasoning_parser == "auto" else reasoning_parser == "think"
        return cls(input_processor, tool_format, tags if parses_reasoning else None)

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
        request = self._request_with_reasoning(conversation, params, add_special_tokens=add_special_tokens)
        tool_format = self._choose_tool_format(tool_choice)
        written_answer = self._written_answer(conversation)
        if tool_format is harmony.HARMONY and conversation.continue_final_message:
            tool_format, tool_choice = HERMES, ToolChoice()  # the reply is within the final message, so is plain text
        elif content_grammar and written_answer.strip() and not tool_choice.required:
            tool_choice = ToolChoice()  # a structured answer that has begun cannot turn into a call
        reply_format = ReplyFormat(
            tool_format=tool_format,
            reasoning_state=request.reasoning.state if request.reasoning else "none",
            tools=frozenset(function["name"] for function in tool_choice.functions),
            structured=content_grammar is not None,
            calls_only=tool_choice.required,
            parameters={function["name"]: function.get("parameters") or {} for function in tool_choice.functions},
            reasoning_tags=self.reasoning_tags or THINK,
        )
        if content_grammar or tool_choice.needs_grammar:
            grammar = self._reply_grammar(reply_format, tool_choice, content_grammar)
            if not tool_choice.functions:
                grammar = replace(grammar, written_text=written_answer)
            request = replace(request, grammar=grammar)
        if tool_format is harmony.HARMONY:
            request = self._ending_at(harmony.END_OF_CALL, request)
        return request, reply_format

    def create_unparsed_request(self, conversation: Conversation, params: SamplingParams | None) -> EngineRequest:
        """Returns the request for a reply that the caller takes as one text, as the Python API does.

        Its grammar and its stop strings apply to all of that text, unless it has a budget for its reasoning content.
        """
        params = self.input_processor.checked_copy(params)
        if params.thinking_token_budget in (None, -1):
            request = self.input_processor.text(self.render(conversation), params, add_special_tokens=False)
            if request.grammar:
                written_text = self._written_answer(conversation)
                request = replace(request, grammar=replace(request.grammar, written_text=written_text))
            return request
        grammar = None
        if params.structured_outputs:
            grammar = Grammar.from_params(params.structured_outputs, "structured_outputs")
        params.structured_outputs = None
        return self.create_request(conversation, params, ToolChoice(), grammar, add_special_tokens=False)[0]

    def render(self, conversation: Conversation) -> ChatPrompt:
        """Returns the conversation's prompt. Only the template's own control tokens will count as such."""
        self.input_processor.require_generation()
        variables = self._template_variables(conversation)
        with errors_for_field("messages"):
            template, images = self.input_processor.chat_template, self.input_processor.images
            messages, image_urls = take_image_urls(conversation.messages)
            if image_urls and not images:
                raise EngineError("the conversation has an image, but this model takes text only")
            if "developer" not in template.source(tools=bool(conversation.tools)):
                messages = [_developer_as_system(message) for message in messages]

            escaped = self.input_processor.control_tokens.escape(messages, variables)
            messages = escaped.messages
            if conversation.tools or any(map(_involves_tools, messages)):
                functions = [tool["function"] for tool in escaped.variables["tools"]] if conversation.tools else []
                messages = adapt_to_template(messages, functions, self.tool_format or HERMES, self._template_support)
            if not conversation.continue_final_message or messages[-1]["role"] == "assistant":  # others may be moved
                messages = self._message_orders[bool(conversation.tools)].fit(messages)

            if not conversation.continue_final_message:
                rendered = self._render_template(messages, escaped.variables)
            elif conversation.add_generation_prompt:
                message = "continue_final_message and add_generation_prompt are both true; set only one of them"
                raise FieldError(message, "continue_final_message")
            else:
                rendered = self._render_with_final_message_open(messages, escaped.variables)
            prompt = escaped.prompt(rendered)
            return images.add_images(prompt, image_urls) if images else prompt

    def _render_template(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        template = self.input_processor.chat_template
        if self._template_takes_parts:
            return template.render(messages, variables, split_content)
        return template.render(messages, variables).replace(IMAGE_MARK, IMAGE_TOKEN)

    @cached_property
    def _message_orders(self) -> dict[bool, MessageOrder]:
        """The key says whether a conversation has tools, since a checkpoint may have another template for those."""
        tools = [{"type": "function", "function": PROBED_FUNCTION}]
        return {
            False: MessageOrder(partial(self._render_template, variables={})),
            True: MessageOrder(partial(self._render_template, variables={"tools": tools})),
        }

    @cached_property
    def _template_takes_parts(self) -> bool:
        return self.input_processor.images is not None and takes_parts(self.input_processor.chat_template)

    @cached_property
    def _template_support(self) -> TemplateSupport:
        support = probe_template(self.input_processor.chat_template)
        if self.tool_format is None and not support.describes_tools:
            return TemplateSupport()  # the model is taught the Hermes format, so its earlier calls must be in that too
        return support

    def _request_with_reasoning(
        self, conversation: Conversation, params: SamplingParams, *, add_special_tokens: bool
    ) -> EngineRequest:
        prompt = self.render(conversation)
        token_budget = params.thinking_token_budget
        if token_budget is None:
            token_budget = self._reasoning_settings(conversation).token_budget
        with errors_for_field("messages"):
            params = replace(params, thinking_token_budget=None)
            request = self.input_processor.text(prompt, params, add_special_tokens=add_special_tokens)

        tags = self.reasoning_tags
        state = _reasoning_state(conversation, prompt.text, tags) if tags else "none"
        if tags is None or state == "none":
            return request
        if token_budget in (None, -1):
            return replace(request, reasoning=ReasoningConfig(tags, state))
        tokenizer = self.input_processor.require_tokenizer("chat")
        single_token = tokenizer.token_id(tags.close)
        closing = tokenizer.encode(tags.close, add_special_tokens=False) if single_token is None else [single_token]
        closing_tokens = tuple(self.input_processor.check_token_ids(tags.close, closing))
        return replace(request, reasoning=ReasoningConfig(tags, state, token_budget, closing_tokens))

    def _ending_at(self, spelling: str, request: EngineRequest) -> EngineRequest:
        """Makes one more token end the request, since some checkpoints leave it out of their EOS tokens."""
        token = self.input_processor.require_tokenizer("chat").token_id(spelling)
        if token is None or request.params.ignore_eos:
            return request
        return replace(request, end_tokens=request.end_tokens | {token})

    def _reasoning_settings(self, conversation: Conversation) -> ReasoningSettings:
        if conversation.reasoning_effort is None:
            return ReasoningSettings({}, None)
        with errors_for_field("reasoning_effort"):
            template = self.input_processor.chat_template
            model_reasons = self.reasoning_tags is not None
            settings = reasoning_settings(conversation.reasoning_effort, template, model_reasons=model_reasons)
        if self.tool_format is harmony.HARMONY and conversation.reasoning_effort in harmony.NEAREST_EFFORT:
            settings.variables["reasoning_effort"] = harmony.NEAREST_EFFORT[conversation.reasoning_effort]
        return settings

    def _written_answer(self, conversation: Conversation) -> str:
        """Returns the part of the answer that the message which is being continued already has."""
        if not conversation.continue_final_message:
            return ""
        text: str = conversation.messages[-1]["content"]
        tags = self.reasoning_tags
        if tags and tags.close in text:
            return text.rpartition(tags.close)[2].lstrip("\n")
        return "" if tags and tags.open in text else text

    def _template_variables(self, conversation: Conversation) -> dict[str, Any]:
        variables = {**self.default_variables, **self._reasoning_settings(conversation).variables}
        variables.update(conversation.chat_template_kwargs)
        if conversation.add_generation_prompt is not None:
            variables["add_generation_prompt"] = conversation.add_generation_prompt
        if conversation.tools:
            functions = conversation.tools
            if self._template_support.needs_complete_functions:
                functions = [with_all_fields(function) for function in functions]
            variables["tools"] = [{"type": "function", "function": function} for function in functions]
        return variables

    def _render_with_final_message_open(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Returns the rendered text up to the end of the last message, without what the template puts after it."""
        end_marker = secrets.token_hex(16)
        marked_message = {**messages[-1], "content": (messages[-1]["content"] or "") + end_marker}
        rendered = self._render_template(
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

    def _reply_grammar(
        self, reply_format: ReplyFormat, tool_choice: ToolChoice, content_grammar: Grammar | None
    ) -> Grammar:
        field_name = "tools"
        content_lark = None
        fallback_lark = None
        if content_grammar and not tool_choice.required:  # a reply that must be a tool call has no content
            content_lark = content_grammar.lark
            field_name = content_grammar.field
            # In Harmony, a call and an answer each begin with a header that the grammar allows.
            if tool_choice.functions and reply_format.tool_format is not harmony.HARMONY:
                fallback_lark = content_lark
        if tool_choice.functions and not self._template_support.takes_parallel_calls:
            tool_choice = replace(tool_choice, parallel=False)
        with errors_for_field(field_name):
            tokenizer = self.input_processor.require_tokenizer(field_name)
            think_token = tokenizer.token_id(reply_format.reasoning_tags.open)
            lark = reply_grammar(reply_format, tool_choice, content_lark, think_token)
        return Grammar(lark, field_name, fallback_lark=fallback_lark)


def _reasoning_state(conversation: Conversation, prompt: str, tags: Tags) -> ReasoningState:
    if prompt.endswith(tags.close):
        return "closed"
    if prompt.rstrip().endswith(tags.close):
        return "none"
    if conversation.continue_final_message:
        reply_so_far = conversation.messages[-1]["content"]
        return "open" if tags.open in reply_so_far and tags.close not in reply_so_far else "none"
    return "open" if prompt.rstrip().endswith(tags.open) else "possible"


def _involves_tools(message: Message) -> bool:
    return message["role"] == "tool" or bool(message.get("tool_calls"))


def _developer_as_system(message: Message) -> Message:
    if message["role"] == "developer":
        return {**message, "role": "system"}
    return message
