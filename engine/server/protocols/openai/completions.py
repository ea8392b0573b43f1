"""The adapter for /v1/completions."""

from dataclasses import replace
from typing import Any

from engine.config import EngineError, SamplingParams
from engine.config.field_errors import errors_for_field
from engine.config.sampling import DEFAULT_MAX_TOKENS
from engine.frontend.detokenizer import Detokenizer
from engine.frontend.events import ChoiceUpdate, TextDelta
from engine.frontend.input_processor import InputProcessor
from engine.frontend.output_processor import EngineRequest
from engine.frontend.outputs import PromptInfo
from engine.frontend.tokenizer import Tokenizer
from engine.server.protocols.adapter import GenerationRequest
from engine.server.protocols.openai.base_adapter import Json, OpenAIAdapter, check_prompt_logprobs_size
from engine.server.protocols.openai.bodies import CompletionBody
from engine.server.protocols.openai.logprobs import CompletionLogprobs, prompt_logprobs
from engine.server.protocols.openai.parsing import split_prompts
from engine.server.protocols.openai.sampling import requested_max_tokens, to_grammar, to_sampling_params
from engine.server.protocols.served_model import ServedModel
from engine.server.settings import MAX_CHOICES


class CompletionAdapter(OpenAIAdapter):
    id_prefix = "cmpl-"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, model: ServedModel, request_id: str) -> None:
        super().__init__(body, model, request_id)
        self._body = body
        self._tokenizer = model.input_processor.tokenizer

        params = _sampling_params(body, model.input_processor.defaults)
        grammar = to_grammar(body)
        engine_requests = []
        with errors_for_field("prompt"):
            for prompt in _split_prompts(body):
                engine_request = _create_request(body, prompt, params, model.input_processor)
                engine_request = model.with_shared_fields(engine_request, body)
                engine_requests.append(replace(engine_request, grammar=grammar))
        field = "logprobs" if body.prompt_logprobs is None else "prompt_logprobs"
        check_prompt_logprobs_size(engine_requests, copies=body.n, field=field)  # every choice repeats its prompt's
        self.request = GenerationRequest(
            engine_requests=engine_requests, stream=body.stream, prompt_only=requested_max_tokens(body) == 0
        )

    def create_choice_writer(self, engine_request: EngineRequest, prompt_info: PromptInfo) -> "_CompletionChoiceWriter":
        return _CompletionChoiceWriter(
            self._body, self._tokenizer, engine_request, prompt_info, prompt_only=self.request.prompt_only
        )


def _sampling_params(body: CompletionBody, defaults: SamplingParams) -> SamplingParams:
    max_tokens = requested_max_tokens(body)
    if max_tokens is None:
        max_tokens = DEFAULT_MAX_TOKENS  # OpenAI's default for this route, too
    elif max_tokens == 0:
        max_tokens = 1  # the engine core always samples a token, which `prompt_only` then drops
    overrides: dict[str, Any] = {"max_tokens": max_tokens, "logprobs": body.logprobs}
    if body.echo and body.logprobs is not None:
        overrides["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
    return to_sampling_params(body, defaults, **overrides)


def _split_prompts(body: CompletionBody) -> list[str | list[int]]:
    prompts = split_prompts(body.prompt, "prompt")
    if len(prompts) * body.n > MAX_CHOICES:
        raise EngineError(f"{len(prompts)} prompts with an n of {body.n} make over {MAX_CHOICES} choices; send fewer")
    return prompts


def _create_request(
    body: CompletionBody, prompt: str | list[int], params: SamplingParams, input_processor: InputProcessor
) -> EngineRequest:
    if isinstance(prompt, str):
        return input_processor.text(prompt, params, add_special_tokens=body.add_special_tokens)
    return input_processor.prompt({"prompt_token_ids": prompt}, params)


class _CompletionChoiceWriter:
    def __init__(
        self,
        body: CompletionBody,
        tokenizer: Tokenizer | None,
        engine_request: EngineRequest,
        prompt_info: PromptInfo,
        *,
        prompt_only: bool,
    ) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._engine_request = engine_request
        self._prompt_logprobs = prompt_info.logprobs or ()
        self._prompt_only = prompt_only
        self._is_first_update = True
        self._logprobs: CompletionLogprobs | None = None
        if body.logprobs is not None:
            preceding_tokens = () if body.echo else engine_request.prompt
            skip_special_tokens = engine_request.params.skip_special_tokens
            self._logprobs = CompletionLogprobs(
                tokenizer, preceding_tokens, body.logprobs, skip_special_tokens=skip_special_tokens
            )

    def whole(self, update: ChoiceUpdate) -> Json:
        body = self._body
        is_first_update = self._is_first_update
        self._is_first_update = False
        echo = None
        if is_first_update and body.echo:
            echo = self._prompt_text()

        text = "".join(event.text for event in update.events if isinstance(event, TextDelta))
        entry: Json = {
            "text": (echo or "") + text,
            "logprobs": self._logprobs_json(update, echo),
            "finish_reason": None,
            "stop_reason": None,
        }
        finish = update.finish
        if finish:
            entry["finish_reason"] = finish.reason
            entry["stop_reason"] = finish.stop_reason
        if body.return_token_ids:
            entry["token_ids"] = update.token_ids
            entry["prompt_token_ids"] = self._engine_request.prompt if is_first_update else None
        if body.prompt_logprobs is not None:
            entry["prompt_logprobs"] = prompt_logprobs(self._tokenizer, self._prompt_logprobs)
        return entry

    def chunks(self, update: ChoiceUpdate) -> list[Json]:
        entry = self.whole(update)  # on this route, a chunk has the same shape as a whole response
        if entry["text"] or entry["logprobs"] or entry["finish_reason"] or self._body.return_token_ids:
            return [entry]
        return []

    def _prompt_text(self) -> str:
        request = self._engine_request
        if request.prompt_text is not None:
            return request.prompt_text
        if self._tokenizer is None:
            return ""
        detokenizer = Detokenizer(self._tokenizer, (), skip_special_tokens=request.params.skip_special_tokens)
        text = "".join(map(detokenizer.push, request.prompt))
        # If the prompt ends within a character, the completion's text begins with that character, if there is any text.
        if self._prompt_only:
            text += detokenizer.flush()
        return text

    def _logprobs_json(self, update: ChoiceUpdate, echo: str | None) -> Json | None:
        """Returns the update's logprobs. If the entry's text begins with `echo`, the prompt's logprobs come first."""
        if self._logprobs is None:
            return None
        if echo is None:
            return self._logprobs.next_tokens(update.token_ids, update.logprobs or ())
        of_prompt = self._logprobs.next_tokens(self._engine_request.prompt, self._prompt_logprobs)
        self._logprobs.text_offset = len(echo)  # detokenising need not give the prompt's text back to the character
        of_output = self._logprobs.next_tokens(update.token_ids, update.logprobs or ())
        return {name: of_prompt[name] + of_output[name] for name in of_prompt}
