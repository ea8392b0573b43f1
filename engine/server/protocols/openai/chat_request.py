"""Turns the body of a chat into a GenerationRequest. The other chat APIs translate their own bodies into this one."""

from collections.abc import Mapping
from dataclasses import replace

from engine.config.field_errors import FieldError
from engine.frontend.chat_processor import Conversation
from engine.server.protocols.adapter import GenerationRequest
from engine.server.protocols.openai.bodies import ChatBody
from engine.server.protocols.openai.conversation import to_conversation, to_tool_choice
from engine.server.protocols.openai.sampling import requested_max_tokens, to_grammar, to_sampling_params
from engine.server.protocols.served_model import ServedModel


def to_generation_request(body: ChatBody, model: ServedModel) -> GenerationRequest:
    if body.top_logprobs and not body.logprobs:
        raise FieldError("top_logprobs needs logprobs to be true", "top_logprobs")
    params = to_sampling_params(
        body,
        model.input_processor.defaults,
        max_tokens=requested_max_tokens(body),
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    tool_choice = to_tool_choice(body)
    content_grammar = to_grammar(body)
    engine_request, reply_format = model.chat_processor.create_request(
        to_prompt_conversation(body), params, tool_choice, content_grammar, add_special_tokens=body.add_special_tokens
    )
    engine_request = model.with_shared_fields(engine_request, body)
    return GenerationRequest(engine_requests=[engine_request], stream=body.stream, reply_format=reply_format)


def to_prompt_conversation(body: ChatBody) -> Conversation:
    """Returns what goes into the prompt. If no tool may be called, the tools stay out of it."""
    conversation = to_conversation(body, body.tools if to_tool_choice(body).functions else [])
    return replace(conversation, reasoning_effort=body.reasoning_effort)


def translated_generation_request(
    body: ChatBody, model: ServedModel, field_names: Mapping[str, str]
) -> GenerationRequest:
    """Takes a body that was translated from another API's. Errors name that API's fields, from `field_names`."""
    try:
        request = to_generation_request(body, model)
    except FieldError as error:
        error.field = field_names.get(error.field or "", error.field)
        raise
    (engine_request,) = request.engine_requests
    grammar = engine_request.grammar
    if grammar is None:
        return request
    grammar = replace(grammar, field=field_names.get(grammar.field, grammar.field))  # it is compiled later
    return replace(request, engine_requests=[replace(engine_request, grammar=grammar)])
