"""/tokenize and /detokenize, as vLLM has them."""

from typing import Any

from engine.config.field_errors import FieldError, errors_for_field
from engine.frontend.detokenizer import decode
from engine.server.protocols.openai.bodies import DetokenizeBody, TokenizeBody
from engine.server.protocols.openai.conversation import render
from engine.server.protocols.openai.logprobs import token_text
from engine.server.protocols.served_model import ServedModel


def tokenize(body: TokenizeBody, model: ServedModel) -> dict[str, Any]:
    model.name_for(body.model)
    input_processor, plain = model.input_processor, body.messages is None
    if (body.prompt is None) == plain:
        raise FieldError("give either prompt or messages", "prompt")
    text = render(body, body.tools, model) if body.prompt is None else body.prompt
    with errors_for_field("prompt" if plain else "messages"):
        special = plain if body.add_special_tokens is None else body.add_special_tokens
        tokens = input_processor.encode(text, add_special_tokens=special)
    spelled = [token_text(input_processor.tokenizer, token) for token in tokens] if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": input_processor.max_model_len,
        "tokens": tokens,
        "token_strs": spelled,
    }


def detokenize(body: DetokenizeBody, model: ServedModel) -> dict[str, Any]:
    model.name_for(body.model)
    with errors_for_field("tokens"):
        tokens = model.input_processor.in_vocabulary("tokens", body.tokens)
        return {"prompt": decode(model.input_processor.tokenizer_for("detokenising"), tokens, special=True)}
