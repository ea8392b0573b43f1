"""/tokenize, /detokenize and /tokenizer_info, as vLLM has them."""

from typing import Any

from engine.config.field_errors import FieldError, errors_for_field
from engine.frontend.control_tokens import ChatPrompt
from engine.frontend.detokenizer import decode
from engine.server.protocols.openai.bodies import DetokenizeBody, TokenizeBody
from engine.server.protocols.openai.conversation import to_conversation
from engine.server.protocols.openai.logprobs import token_text
from engine.server.protocols.openai.parsing import parse_body
from engine.server.protocols.served_model import ServedModel


def tokenize(raw_body: bytes, model: ServedModel) -> dict[str, Any]:
    body = parse_body(raw_body, TokenizeBody)
    model.resolve_name(body.model)  # refuses the name of another model
    if (body.prompt is None) == (body.messages is None):
        raise FieldError("the body must have exactly one of prompt and messages", "prompt")

    prompt: str | ChatPrompt
    if body.prompt is not None:
        prompt = body.prompt
        field_name = "prompt"
        add_special_tokens = True
    else:
        prompt = model.chat_processor.render(to_conversation(body, body.tools))
        field_name = "messages"
        add_special_tokens = False  # the chat template writes them
    if body.add_special_tokens is not None:
        add_special_tokens = body.add_special_tokens

    input_processor = model.input_processor
    with errors_for_field(field_name):
        tokens = input_processor.encode(prompt, add_special_tokens=add_special_tokens)
    token_strs = None
    if body.return_token_strs:
        token_strs = [token_text(input_processor.tokenizer, token) for token in tokens]
    return {
        "count": len(tokens),
        "max_model_len": input_processor.max_model_len,
        "tokens": tokens,
        "token_strs": token_strs,
    }


def detokenize(raw_body: bytes, model: ServedModel) -> dict[str, Any]:
    body = parse_body(raw_body, DetokenizeBody)
    model.resolve_name(body.model)  # refuses the name of another model
    with errors_for_field("tokens"):
        tokens = model.input_processor.check_token_ids("tokens", body.tokens)
        tokenizer = model.input_processor.require_tokenizer("detokenising")
    return {"prompt": decode(tokenizer, tokens, skip_special_tokens=False)}


def tokenizer_info(model: ServedModel) -> dict[str, Any]:
    """Returns the special tokens and the chat template, under the keys that they have in tokenizer_config.json."""
    input_processor = model.input_processor
    input_processor.require_tokenizer("/tokenizer_info")
    return {
        **input_processor.chat_template.settings,
        "tokenizer_class": "PreTrainedTokenizerFast",  # the class of transformers that reads a tokenizer.json
        "model_max_length": input_processor.max_model_len,
    }
