"""Translates the bodies of the pooling APIs into EngineRequests, and the resulting vectors into responses."""

import base64
import time
from collections.abc import Sequence
from typing import Any

from engine.config.field_errors import FieldError, errors_for_field
from engine.frontend.output_processor import EngineRequest
from engine.frontend.outputs import PromptInfo
from engine.frontend.pooling import PoolingProcessor
from engine.server.protocols.adapter import PoolingAdapter
from engine.server.protocols.openai.parsing import parse_body, split_prompts
from engine.server.protocols.pooling.bodies import EmbeddingBody, PoolingBody, RerankBody, ScoreBody, Texts
from engine.server.protocols.served_model import ServedModel
from engine.server.settings import MAX_POOLING_INPUTS


class _BaseAdapter(PoolingAdapter):
    def __init__(self, body: PoolingBody, model: ServedModel, truncate_prompt_tokens: int | None) -> None:
        self._common_body = body
        self._model_name = model.resolve_name(body.model)
        self._processor = PoolingProcessor.create(model.input_processor, truncate_prompt_tokens)

    def _set_requests(self, requests: Sequence[EngineRequest]) -> None:
        body, with_scheduling = self._common_body, self._processor.input_processor.with_scheduling
        self.engine_requests = [with_scheduling(request, body.priority, body.cache_salt) for request in requests]

    def _shared_fields(self, response_id: str) -> dict[str, Any]:
        num_tokens = sum(len(request.prompt) for request in self.engine_requests)
        usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
        return {"id": response_id, "created": int(time.time()), "model": self._model_name, "usage": usage}


class EmbeddingAdapter(_BaseAdapter):
    def __init__(self, raw_body: bytes, model: ServedModel) -> None:
        self._body = body = parse_body(raw_body, EmbeddingBody)
        super().__init__(body, model, body.truncate_prompt_tokens)
        inputs = split_prompts(body.input, "input")
        _check_count(inputs, "input")
        _check_kind_of_inputs(inputs, add_special_tokens=body.add_special_tokens)
        with errors_for_field("input"):
            self._set_requests([self._processor.embedding_request(each) for each in inputs])
        self._processor.check_dimensions(body.dimensions)

    def response(self, request_id: str, results: Sequence[PromptInfo]) -> dict[str, Any]:
        data = []
        for index, result in enumerate(results):
            vector = self._processor.embedding(result, self._body.dimensions)
            is_base64 = self._body.encoding_format == "base64"
            embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_base64 else vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        return {**self._shared_fields(f"embd-{request_id}"), "object": "list", "data": data}


class RerankAdapter(_BaseAdapter):
    truncates_by_default = False

    def __init__(self, raw_body: bytes, model: ServedModel) -> None:
        self._body = body = parse_body(raw_body, RerankBody)
        truncate_prompt_tokens = body.truncate_prompt_tokens
        if (body.max_tokens_per_doc or self.truncates_by_default) and truncate_prompt_tokens is None:
            truncate_prompt_tokens = -1  # this client expects long documents to be cut, and not refused
        super().__init__(body, model, truncate_prompt_tokens)
        self._documents = [document if isinstance(document, str) else document.text for document in body.documents]
        _check_count(self._documents, "documents")
        with errors_for_field("documents"):
            self._set_requests(self._processor.score_requests([body.query], self._documents, body.max_tokens_per_doc))

    def response(self, request_id: str, results: Sequence[PromptInfo]) -> dict[str, Any]:
        scores = self._processor.scores(results, len(self._documents))
        ranking = []
        for index in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: self._body.top_n or None]:
            document = {"document": {"text": self._documents[index]}} if self._body.return_documents else {}
            ranking.append({"index": index, "relevance_score": scores[index], **document})
        return {**self._shared_fields(f"rerank-{request_id}"), "results": ranking}


class CohereRerankAdapter(RerankAdapter):
    """Cohere's API cuts long documents unasked, and LangChain's `compress_documents` has no way to ask."""

    truncates_by_default = True


class ScoreAdapter(_BaseAdapter):
    def __init__(self, raw_body: bytes, model: ServedModel) -> None:
        body = parse_body(raw_body, ScoreBody)
        super().__init__(body, model, body.truncate_prompt_tokens)
        queries = _one_of(body.queries, body.text_1, "queries", "text_1")
        self._documents = _one_of(body.documents, body.text_2, "documents", "text_2")
        _check_count(self._documents, "documents")
        with errors_for_field("documents"):
            self._set_requests(self._processor.score_requests(queries, self._documents))

    def response(self, request_id: str, results: Sequence[PromptInfo]) -> dict[str, Any]:
        scores = self._processor.scores(results, len(self._documents))
        data = [{"object": "score", "index": index, "score": score} for index, score in enumerate(scores)]
        return {**self._shared_fields(f"score-{request_id}"), "object": "list", "data": data}


def _one_of(texts: Texts | None, older_texts: Texts | None, field: str, older_field: str) -> list[str]:
    given = [each for each in (texts, older_texts) if each is not None]
    if len(given) != 1:
        raise FieldError(f"the body must have exactly one of {field} and {older_field}", field)
    return [given[0]] if isinstance(given[0], str) else given[0]


def _check_kind_of_inputs(inputs: Sequence[object], *, add_special_tokens: bool) -> None:
    """In OpenAI's API, token ids are those of OpenAI's tokeniser, and nothing in the ids tells them from the model's.

    So a client that sends the model's own ids has to say so, with a field that OpenAI's API does not have.
    """
    for each in inputs:
        if isinstance(each, str) and not add_special_tokens:
            raise FieldError("add_special_tokens can be false only if every input is token ids", "add_special_tokens")
        if each and not isinstance(each, str) and add_special_tokens:
            raise FieldError(
                "input has token ids, which may be those of OpenAI's tokeniser and so mean something else to this "
                "model; send text, which LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False, "
                "or set add_special_tokens to false if they are this model's own ids",
                "input",
            )


def _check_count(inputs: Sequence[object], field: str) -> None:
    if not 1 <= len(inputs) <= MAX_POOLING_INPUTS:
        raise FieldError(f"{field} has {len(inputs)} entries; expected from 1 to {MAX_POOLING_INPUTS}", field)
