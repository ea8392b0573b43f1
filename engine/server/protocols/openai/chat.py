"""/v1/chat/completions."""

import secrets
import string
from collections import Counter

from engine.config.field_errors import FieldError, errors_for_field
from engine.frontend.markers import THINK
from engine.frontend.output_processor import EngineRequest
from engine.frontend.outputs import CompletionOutput
from engine.frontend.tokenizer import Tokenizer
from engine.frontend.tool_parsers.formats import HERMES, LLAMA3_JSON, ToolCallFormat
from engine.frontend.tool_parsers.reply_parser import ReasoningState, ReplyFormat, ReplyParser, ToolCallDelta
from engine.frontend.tool_parsers.tool_choice import ToolChoice, reply_grammar
from engine.server.core.messages import PromptInfo
from engine.server.protocols.openai.bodies import AllowedChoice, ChatBody, NamedChoice
from engine.server.protocols.openai.conversation import function_of, render, text_of
from engine.server.protocols.openai.handler import GenerationHandler, Json
from engine.server.protocols.openai.logprobs import chat_logprobs, prompt_logprobs
from engine.server.protocols.openai.sampling import Grammar, content_grammar, sampling_params, token_limit
from engine.server.protocols.served_model import ServedModel


class ChatHandler(GenerationHandler):
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel, request_id: str) -> None:
        super().__init__(body, model, request_id)
        self._body, self._tokenizer = body, model.input_processor.tokenizer
        if body.top_logprobs and not body.logprobs:
            raise FieldError("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = body.top_logprobs if body.logprobs else None
        params = sampling_params(body, model.input_processor.defaults, max_tokens=token_limit(body), logprobs=logprobs)
        offer, content = _offer(body), content_grammar(body)
        prompt = render(body, body.tools if offer.functions else [], model, **_effort(body, model))
        with errors_for_field("messages"):
            self.prompts = [model.input_processor.text(prompt, params, add_special_tokens=body.add_special_tokens)]
        self.check_scoring(copies=1, field="prompt_logprobs")
        names = frozenset(function["name"] for function in offer.functions)
        tool_format, reasoning_state = _tool_format(model, offer), _reasoning(body, model, prompt.text)
        self._form = ReplyFormat(
            tool_format, reasoning_state, names, structured=content is not None, calls_only=offer.required
        )
        self.grammar = None
        if content or offer.needs_grammar:
            field = content.field if content and not offer.required else "tools"
            with errors_for_field(field):
                think_token = model.input_processor.tokenizer_for(field).token_id(THINK.open)
                self.grammar = Grammar(reply_grammar(self._form, offer, content and content.lark, think_token), field)

    def choice(self, prompt: EngineRequest, prompt_info: PromptInfo) -> "_Choice":
        return _Choice(self._body, self._tokenizer, ReplyParser(self._form))

    def about_prompt(self, prompt_info: PromptInfo) -> Json:
        about: Json = {"prompt_token_ids": self.prompts[0].prompt} if self._body.return_token_ids else {}
        if prompt_info.logprobs is not None:
            about["prompt_logprobs"] = prompt_logprobs(self._tokenizer, prompt_info.logprobs)
        return about


def _offer(body: ChatBody) -> ToolChoice:
    choice, functions = body.tool_choice, {tool.function.name: function_of(tool) for tool in body.tools}
    if len(functions) < len(body.tools):
        ((name, _),) = Counter(tool.function.name for tool in body.tools).most_common(1)
        raise FieldError(f"tools has more than one function named {name!r}", "tools")
    if isinstance(choice, NamedChoice):
        names, required = [choice.function.name], True
    elif isinstance(choice, AllowedChoice):
        names = list(dict.fromkeys(tool.function.name for tool in choice.allowed_tools.tools))
        required = choice.allowed_tools.mode == "required"
    else:
        names, required = [] if choice == "none" else list(functions), choice == "required"
    if unknown := [name for name in names if name not in functions]:
        raise FieldError(f"tool_choice names {unknown[0]!r}, which is not among the tools", "tool_choice")
    if required and not names:
        raise FieldError("tool_choice requires a call, but there are no tools to call", "tool_choice")
    several = body.parallel_tool_calls and not isinstance(choice, NamedChoice)
    return ToolChoice([functions[name] for name in names], required, several)


def _tool_format(model: ServedModel, offer: ToolChoice) -> ToolCallFormat:
    if model.tool_format or not offer.functions or not model.input_processor.chat_template.reads("tools"):
        return model.tool_format or HERMES
    if offer.required:  # the grammar gives the call a form that can be read
        return LLAMA3_JSON
    raise FieldError(
        "this model's chat template writes tool calls in a form that the server does not know; "
        "use a tool_choice that requires a call, or start the server with --tool-call-parser",
        "tool_choice",
    )


def _reasoning(body: ChatBody, model: ServedModel, prompt: str) -> ReasoningState:
    if not model.parses_reasoning or prompt.rstrip().endswith(THINK.close):
        return "none"
    if body.continue_final_message:
        begun = text_of(body.messages[-1], "")
        return "open" if THINK.open in begun and THINK.close not in begun else "none"
    return "open" if prompt.rstrip().endswith(THINK.open) else "possible"


def _effort(body: ChatBody, model: ServedModel) -> dict[str, str]:
    if body.reasoning_effort is None or (body.reasoning_effort == "none" and not model.parses_reasoning):
        return {}
    with errors_for_field("reasoning_effort"):
        if not model.input_processor.chat_template.reads("reasoning_effort"):
            raise FieldError(
                "this model's chat template has no reasoning_effort; chat_template_kwargs sets what it has"
            )
    return {"reasoning_effort": body.reasoning_effort}


class _Choice:
    def __init__(self, body: ChatBody, tokenizer: Tokenizer | None, parser: ReplyParser) -> None:
        self._body, self._tokenizer, self._parser = body, tokenizer, parser
        self._begun = False
        last = body.messages[-1]
        self._echo = text_of(last, "") if body.echo and last.role == "assistant" else ""

    def chunks(self, piece: CompletionOutput) -> list[Json]:
        blank: Json = {"delta": {}, "logprobs": None, "finish_reason": None}
        chunks: list[Json] = [] if self._begun else [blank | {"delta": {"role": "assistant", "content": self._echo}}]
        self._begun = True
        delta, tokens = self._read(piece), self._tokens(piece)
        if delta or any(tokens.values()):
            chunks.append(blank | {"delta": delta} | tokens)
        if piece.finish_reason:
            chunks.append(blank | self._ending(piece))
        return chunks

    def whole(self, output: CompletionOutput) -> Json:
        parts = self._read(output)
        for call in parts.get("tool_calls", ()):
            del call["index"]
        content = self._echo + parts.get("content", "")
        message = {"role": "assistant", **parts, "content": content or (None if parts else ""), "refusal": None}
        return {"message": message, **self._tokens(output), **self._ending(output)}

    def _read(self, piece: CompletionOutput) -> Json:
        parts = self._parser.push(piece.text, last=piece.finish_reason is not None)
        found = {
            "reasoning_content": "".join(parts.reasoning),
            "content": "".join(parts.content),
            "tool_calls": [_call(part) for part in parts.calls],
        }
        return {name: value for name, value in found.items() if value}

    def _tokens(self, piece: CompletionOutput) -> Json:
        rows, top = piece.logprobs, self._body.top_logprobs
        found = {"logprobs": None if rows is None else chat_logprobs(self._tokenizer, piece.token_ids, rows, top)}
        return found | {"token_ids": piece.token_ids} if self._body.return_token_ids else found

    def _ending(self, piece: CompletionOutput) -> Json:
        called = self._parser.calls and piece.finish_reason == "stop"
        return {"finish_reason": "tool_calls" if called else piece.finish_reason, "stop_reason": piece.stop_reason}


def _call(part: ToolCallDelta) -> Json:
    function = {"arguments": "".join(part.arguments)}
    if part.name is None:
        return {"index": part.index, "function": function}
    # Mistral's templates refuse any id but nine letters and digits.
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"index": part.index, "id": call_id, "type": "function", "function": {"name": part.name, **function}}
