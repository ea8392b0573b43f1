"""/v1/completions."""

from dataclasses import replace
from typing import Any

from engine.config import EngineError, SamplingParams
from engine.config.field_errors import errors_for_field
from engine.frontend.detokenizer import Detokenizer
from engine.frontend.input_processor import InputProcessor
from engine.frontend.output_processor import EngineRequest
from engine.frontend.outputs import CompletionOutput
from engine.frontend.tokenizer import Tokenizer
from engine.server.core.messages import PromptInfo
from engine.server.protocols.openai.bodies import CompletionBody
from engine.server.protocols.openai.handler import GenerationHandler, Json
from engine.server.protocols.openai.logprobs import CompletionLogprobs, prompt_logprobs
from engine.server.protocols.openai.sampling import content_grammar, sampling_params, token_limit
from engine.server.protocols.served_model import ServedModel
from engine.server.settings import MAX_CHOICES


class CompletionHandler(GenerationHandler):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, model: ServedModel, request_id: str) -> None:
        super().__init__(body, model, request_id)
        self._body, self._tokenizer = body, model.input_processor.tokenizer
        limit = token_limit(body)
        self.counts_output = limit != 0  # 0 only scores the prompt: the one token that is drawn is dropped
        settled = {"max_tokens": SamplingParams.max_tokens if limit is None else limit or 1, "logprobs": body.logprobs}
        if body.echo and body.logprobs is not None:
            settled["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        params = sampling_params(body, model.input_processor.defaults, **settled)
        self.grammar = content_grammar(body)
        with errors_for_field("prompt"):
            self.prompts = [self._request(prompt, model.input_processor, params) for prompt in _prompts(body)]
        self.check_scoring(copies=body.n, field="logprobs" if body.prompt_logprobs is None else "prompt_logprobs")

    def choice(self, prompt: EngineRequest, prompt_info: PromptInfo) -> "_Choice":
        return _Choice(self._body, self._tokenizer, prompt, prompt_info)

    def _request(
        self, prompt: str | list[int], input_processor: InputProcessor, params: SamplingParams
    ) -> EngineRequest:
        if isinstance(prompt, str):
            return input_processor.text(prompt, params, add_special_tokens=self._body.add_special_tokens)
        return input_processor.prompt({"prompt_token_ids": prompt}, params)


def _prompts(body: CompletionBody) -> list[Any]:
    given = body.prompt
    prompts = [given] if isinstance(given, str) or all(isinstance(item, int) for item in given) else given
    if any(isinstance(prompt, int) for prompt in prompts):
        raise EngineError("the prompt mixes token ids with prompts; expected text, token ids, or a list of either")
    if len(prompts) * body.n > MAX_CHOICES:
        raise EngineError(f"{len(prompts)} prompts with an n of {body.n} make over {MAX_CHOICES} choices; send fewer")
    return list(prompts)


class _Choice:
    def __init__(
        self, body: CompletionBody, tokenizer: Tokenizer | None, prompt: EngineRequest, prompt_info: PromptInfo
    ) -> None:
        self._body, self._tokenizer, self._prompt, self._opening = body, tokenizer, prompt, prompt_info
        self._special = not prompt.params.skip_special_tokens
        self._begun = False
        if body.logprobs is not None:
            context = () if body.echo else prompt.prompt
            self._logprobs = CompletionLogprobs(tokenizer, context, body.logprobs, special=self._special)

    def chunks(self, piece: CompletionOutput) -> list[Json]:
        part = self.whole(piece)
        return [part] if part["text"] or part["logprobs"] or piece.finish_reason or self._body.return_token_ids else []

    def whole(self, output: CompletionOutput) -> Json:
        body, first, self._begun = self._body, not self._begun, True
        if token_limit(body) == 0:
            output = replace(output, text="", token_ids=[], logprobs=[], finish_reason="length", stop_reason=None)
        echo = self._echo() if first and body.echo else None
        part: Json = {
            "text": (echo or "") + output.text,
            "logprobs": None if body.logprobs is None else self._scores(output, echo),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if body.return_token_ids:
            part |= {"token_ids": output.token_ids, "prompt_token_ids": self._prompt.prompt if first else None}
        if body.prompt_logprobs is not None:
            part["prompt_logprobs"] = prompt_logprobs(self._tokenizer, self._opening.logprobs or ())
        return part

    def _echo(self) -> str:
        if self._prompt.text is not None or self._tokenizer is None:
            return self._prompt.text or ""
        detokenizer = Detokenizer(self._tokenizer, (), special=self._special)
        text = "".join(map(detokenizer.push, self._prompt.prompt))
        # If the prompt ends within a character, the completion's text begins with that character.
        return text + detokenizer.flush() if token_limit(self._body) == 0 else text

    def _scores(self, output: CompletionOutput, echo: str | None) -> Json:
        if echo is None:
            return self._logprobs.of(output.token_ids, output.logprobs or ())
        before = self._logprobs.of(self._prompt.prompt, self._opening.logprobs or ())
        self._logprobs.offset = len(echo)  # a tokeniser need not give the prompt's text back to the character
        after = self._logprobs.of(output.token_ids, output.logprobs or ())
        return {name: before[name] + after[name] for name in before}
