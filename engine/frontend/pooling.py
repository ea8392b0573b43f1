"""Turns texts into the requests of a pooling model, and the model's vectors into embeddings and scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.config import EngineError, PoolingConfig, SamplingParams
from engine.config.errors import check_integer
from engine.config.field_errors import FieldError, TooLongError, errors_for_field
from engine.frontend.input_processor import InputProcessor
from engine.frontend.output_processor import EngineRequest
from engine.frontend.outputs import PromptInfo
from engine.program.step import NO_SECOND_SEGMENT

Vector = NDArray[np.float32]


@dataclass(frozen=True)
class PoolingProcessor:
    """Serves one call. Inputs are cut to `max_length` tokens. With None, one that is too long is refused."""

    input_processor: InputProcessor
    config: PoolingConfig
    max_length: int | None

    @classmethod
    def create(cls, input_processor: InputProcessor, truncate_prompt_tokens: int | None) -> "PoolingProcessor":
        if input_processor.pooling is None:
            raise EngineError(
                "this model generates text, and gives no embeddings or scores; load an embedding model or a reranker"
            )
        max_length = truncate_prompt_tokens
        if max_length == -1:
            max_length = input_processor.max_model_len
        elif max_length is not None:
            with errors_for_field("truncate_prompt_tokens"):
                max_length = check_integer("truncate_prompt_tokens", max_length, 1, input_processor.max_model_len)
        return cls(input_processor, input_processor.pooling, max_length)

    def embedding_request(self, text_or_tokens: str | Sequence[int], max_tokens: int | None = None) -> EngineRequest:
        """`max_tokens` is a further limit for this one text, and does not count the special tokens."""
        if self.config.task != "embed":
            raise EngineError("this model is a reranker, which scores pairs of texts and gives no embeddings")
        before, after = self.input_processor.special_tokens_around_text
        if isinstance(text_or_tokens, str):
            content = self._encode(self.config.prompt + text_or_tokens)
        else:
            content = self._without_special_tokens(text_or_tokens, before, after)
        content = self._truncate(content[:max_tokens], self._room(len(before) + len(after)))
        return self._request([*before, *content, *after])

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is None or dimensions == self.config.size:
            return
        if not self.config.is_matryoshka:
            message = f"this model was not trained for shorter embeddings, so dimensions must be {self.config.size}"
            raise FieldError(message, "dimensions")
        with errors_for_field("dimensions"):
            check_integer("dimensions", dimensions, 1, self.config.size)

    def embedding(self, result: PromptInfo, dimensions: int | None = None) -> Vector:
        vector = _vector(result)[: dimensions or self.config.default_dimensions]
        return _unit_length(vector) if self.config.normalize else vector

    def score_requests(
        self, queries: Sequence[str], documents: Sequence[str], max_document_tokens: int | None = None
    ) -> list[EngineRequest]:
        """There is one query for all documents, or one for each. `scores` takes the results of these requests."""
        if not documents or len(queries) not in (1, len(documents)):
            raise EngineError(
                f"there are {len(queries)} queries for {len(documents)} documents; "
                "give at least one document, and either one query or one for each document"
            )
        if self.config.task == "embed":
            document_requests = [self.embedding_request(_text(each), max_document_tokens) for each in documents]
            return document_requests + [self.embedding_request(_text(query)) for query in queries]
        query_tokens = [self._encode(self.config.prompt + _text(query)) for query in queries]
        document_tokens = [self._encode(_text(document))[:max_document_tokens] for document in documents]
        return [
            self._pair_request(query_tokens[index % len(queries)], document)
            for index, document in enumerate(document_tokens)
        ]

    def scores(self, results: Sequence[PromptInfo], num_documents: int) -> list[float]:
        """Returns each document's score. With an embedding model, that is its cosine similarity to the query."""
        if self.config.task == "embed":
            vectors = np.stack([_unit_length(self.embedding(result)) for result in results])
            scores = (vectors[:num_documents] * vectors[num_documents:]).sum(axis=1)
        else:
            scores = np.concatenate([_vector(result) for result in results])
            if self.config.sigmoid:
                scores = np.exp(-np.logaddexp(0, -scores))
        return [float(score) for score in scores]

    def _encode(self, text: str) -> list[int]:
        """Of a very long text, only the part that truncation can keep is tokenised."""
        tokenizer = self.input_processor.require_tokenizer("a text prompt")
        max_characters = self.input_processor.max_characters
        if self.config.lower_case:
            text = text.lower()
        if len(text) > max_characters:
            if self.max_length is None:
                raise self._too_long_error(f"{len(text)} characters")
            part = text[-max_characters:] if self.config.truncates_left else text[:max_characters]
            tokens = tokenizer.encode(part, add_special_tokens=False)
            if len(tokens) > self.max_length:  # a part that is mostly spaces, or one long word, has too few tokens
                return tokens
        return tokenizer.encode(text, add_special_tokens=False)

    def _truncate(self, tokens: list[int], num_kept: int | None) -> list[int]:
        if num_kept is None or len(tokens) <= num_kept:
            return tokens
        return tokens[len(tokens) - num_kept :] if self.config.truncates_left else tokens[:num_kept]

    def _without_special_tokens(self, tokens: Sequence[int], before: list[int], after: list[int]) -> list[int]:
        """Ids that lack the special tokens come from another tokeniser, and would give an embedding of nonsense."""
        tokens = list(tokens)
        content = tokens[len(before) : len(tokens) - len(after)]
        if not tokens:
            raise EngineError("an input is empty; it needs at least one token")
        if [*before, *content, *after] != tokens:
            raise EngineError(
                f"this model's token ids begin with {before} and end with {after}, so these are another tokeniser's; "
                "send text, which LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False"
            )
        return content

    def _pair_request(self, query: list[int], document: list[int]) -> EngineRequest:
        """Truncation takes from the longer text first."""
        before, between, after, has_token_types = self.input_processor.require_tokenizer("scoring").pair_template
        room = self._room(len(before) + len(between) + len(after))
        if room is not None:
            shorter, longer = (query, document) if len(query) <= len(document) else (document, query)
            num_shorter = min(len(shorter), room // 2)
            shorter, longer = self._truncate(shorter, num_shorter), self._truncate(longer, room - num_shorter)
            query, document = (shorter, longer) if len(query) <= len(document) else (longer, shorter)
        first_segment = [*before, *query, *between]
        second_segment = len(first_segment) if has_token_types else NO_SECOND_SEGMENT
        return self._request([*first_segment, *document, *after], second_segment)

    def _room(self, num_special_tokens: int) -> int | None:
        """Returns how many tokens of text truncation keeps, or None without truncation."""
        if self.max_length is None:
            return None
        if self.max_length <= num_special_tokens:
            message = f"truncate_prompt_tokens must be above {num_special_tokens}, the number of special tokens"
            raise FieldError(message, "truncate_prompt_tokens")
        return self.max_length - num_special_tokens

    def _request(self, tokens: list[int], second_segment: int = NO_SECOND_SEGMENT) -> EngineRequest:
        if not tokens:
            raise EngineError("an input is empty; it needs at least one token")
        if len(tokens) > self.input_processor.max_model_len:
            raise self._too_long_error(f"{len(tokens)} tokens")
        return EngineRequest(
            prompt=self.input_processor.check_token_ids("the input", tokens),
            prompt_text=None,
            params=SamplingParams(),
            seed=0,
            max_tokens=0,
            end_tokens=frozenset(),
            second_segment=second_segment,
        )

    def _too_long_error(self, length: str) -> TooLongError:
        return TooLongError(
            f"an input has {length}, but max_model_len is {self.input_processor.max_model_len} tokens; "
            "split the text, or set truncate_prompt_tokens to -1 to use only the part that fits"
        )


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise EngineError(f"an input is {value!r:.80}; expected a string")
    return value


def _vector(result: PromptInfo) -> Vector:
    return np.frombuffer(result.vector, np.float32)


def _unit_length(vector: Vector) -> Vector:
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-12), np.float32)
