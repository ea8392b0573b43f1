"""What chat and completions share: a checked request, and how the step loop's news becomes its response."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol

import msgspec

from engine.config import SamplingParams
from engine.config.sampling import StructuredOutputsParams
from engine.frontend.output_processor import EngineRequest
from engine.frontend.outputs import CompletionOutput
from engine.server.core.messages import OutputDelta, PromptInfo
from engine.server.http.errors import ApiError
from engine.server.http.sse import DONE, event
from engine.server.protocols.openai.bodies import Generation, StreamOptions
from engine.server.protocols.openai.sampling import Grammar
from engine.server.protocols.served_model import ServedModel
from engine.server.settings import MAX_HELD_ENTRIES

Json = dict[str, Any]


class Choice(Protocol):
    """One entry of `choices`. It is asked either for its chunks, piece by piece, or once for the whole."""

    def chunks(self, piece: CompletionOutput) -> list[Json]: ...

    def whole(self, output: CompletionOutput) -> Json: ...


class GenerationHandler(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str
    prompts: list[EngineRequest]
    grammar: Grammar | None
    counts_output = True

    def __init__(self, body: Generation, model: ServedModel, request_id: str) -> None:
        self.stream = body.stream
        self.completion_tokens = 0
        self._options = body.stream_options or StreamOptions()
        self._head = {
            "id": self.id_prefix + request_id,
            "created": int(time.time()),
            "model": model.name_for(body.model),
        }
        self._prompt_infos: dict[int, PromptInfo] = {}
        self._choices: dict[int, Choice] = {}

    @abstractmethod
    def choice(self, prompt: EngineRequest, prompt_info: PromptInfo) -> Choice: ...

    def about_prompt(self, prompt_info: PromptInfo) -> Json:
        """Fields for the top of the response, or of its first chunk."""
        return {}

    def check_scoring(self, *, copies: int, field: str) -> None:
        """A prompt's logprobs come all at once, so their number is bounded before any is computed."""
        if (top := self.prompts[0].params.prompt_logprobs) is not None:
            count = copies * (top + 1) * sum(len(prompt.prompt) for prompt in self.prompts)
            if count > MAX_HELD_ENTRIES:
                message = f"the prompts would have {count} logprobs, and the limit is {MAX_HELD_ENTRIES}"
                raise ApiError(400, message, param=field, code="response_too_large")

    @property
    def params(self) -> SamplingParams:
        structure = StructuredOutputsParams(grammar=self.grammar.lark) if self.grammar else None
        return replace(self.prompts[0].params, structured_outputs=structure)

    def events(self, deltas: Sequence[OutputDelta], *, last: bool) -> bytes:
        chunks = []
        for item in deltas:
            extra = self.about_prompt(item.prompt_info) if item.prompt_info else {}
            for index, piece in self._pieces(item):
                for part in self._choices[index].chunks(piece):
                    chunks.append(self._chunk([{"index": index, **part}], self._options.continuous_usage_stats) | extra)
                    extra = {}
        if last and self._options.include_usage:
            chunks.append(self._chunk([], with_usage=True))
        return b"".join(event(msgspec.json.encode(chunk)) for chunk in chunks) + DONE * last

    def whole(self, deltas: Sequence[OutputDelta]) -> bytes:
        pieces: dict[int, list[CompletionOutput]] = {}
        for index, piece in chain.from_iterable(map(self._pieces, deltas)):
            pieces.setdefault(index, []).append(piece)
        choices = [{"index": index, **self._choices[index].whole(_joined(pieces[index]))} for index in sorted(pieces)]
        response = {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}
        return msgspec.json.encode(response | self.about_prompt(self._prompt_infos[0]))

    def _pieces(self, delta: OutputDelta) -> list[tuple[int, CompletionOutput]]:
        prompt = self.prompts[delta.prompt]
        first = delta.prompt * prompt.params.n
        if delta.prompt_info:
            self._prompt_infos[delta.prompt] = delta.prompt_info
            self._choices |= {first + index: self.choice(prompt, delta.prompt_info) for index in range(prompt.params.n)}
        self.completion_tokens += sum(len(piece.token_ids) for piece in delta.outputs) * self.counts_output
        return [(first + piece.index, piece) for piece in delta.outputs]

    def _chunk(self, choices: list[Json], with_usage: bool | None) -> Json:
        chunk: Json = {**self._head, "object": self.chunk_object, "choices": choices}
        if self._options.include_usage:
            chunk["usage"] = self._usage() if with_usage else None
        return chunk

    def _usage(self) -> Json:
        prompt_tokens = sum(len(prompt.prompt) for prompt in self.prompts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(found.cached_tokens for found in self._prompt_infos.values())
            },
        }


def _joined(pieces: list[CompletionOutput]) -> CompletionOutput:
    last, rows = pieces[-1], [row for piece in pieces for row in piece.logprobs or ()]
    return replace(
        last,
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=None if last.logprobs is None else rows,
    )
