"""/tokenize and /detokenize, as vLLM has them."""

from typing import Any

from engine.server.api.bodies import DetokenizeBody, TokenizeBody
from engine.server.api.conversation import render
from engine.server.api.logprobs import token_text
from engine.server.model import ServedModel
from engine.spec.fields import FieldError, blaming
from engine.text.detokenizer import decode


def tokenize(body: TokenizeBody, model: ServedModel) -> dict[str, Any]:
    model.name_for(body.model)
    intake, plain = model.intake, body.messages is None
    if (body.prompt is None) == plain:
        raise FieldError("give either prompt or messages", "prompt")
    text = render(body, body.tools, model) if body.prompt is None else body.prompt
    with blaming("prompt" if plain else "messages"):
        special = plain if body.add_special_tokens is None else body.add_special_tokens
        tokens = intake.encode(text, add_special_tokens=special)
    spelled = [token_text(intake.tokenizer, token) for token in tokens] if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": intake.max_model_len, "tokens": tokens, "token_strs": spelled}


def detokenize(body: DetokenizeBody, model: ServedModel) -> dict[str, Any]:
    model.name_for(body.model)
    with blaming("tokens"):
        tokens = model.intake.in_vocabulary("tokens", body.tokens)
        return {"prompt": decode(model.intake.tokenizer_for("detokenising"), tokens, special=True)}
