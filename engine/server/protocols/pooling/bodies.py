"""The request bodies of /v1/embeddings, /v1/rerank and /v1/score."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from engine.server.protocols.openai.bodies import Body, Int64, NonNegativeInt64

PositiveInt64 = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Texts = str | list[str]


class PoolingBody(Body, kw_only=True):
    no_op_values: ClassVar[dict[str, object]] = {"add_special_tokens": True}

    truncate_prompt_tokens: Int64 | None = None
    priority: Int64 = 0
    cache_salt: str | None = None


class EmbeddingBody(PoolingBody, kw_only=True):
    no_op_values: ClassVar[dict[str, object]] = {}

    input: str | list[str | NonNegativeInt64 | list[NonNegativeInt64]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt64 | None = None
    add_special_tokens: bool = True  # must be false for token ids, and true for text


class Document(Struct):
    text: str


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: NonNegativeInt64 = 0  # 0 returns all documents
    return_documents: bool = True
    max_tokens_per_doc: PositiveInt64 | None = None


class ScoreBody(PoolingBody, kw_only=True):
    """`text_1` and `text_2` are vLLM's older names for `queries` and `documents`."""

    no_op_values: ClassVar[dict[str, object]] = {**PoolingBody.no_op_values, "encoding_format": "float"}

    queries: Texts | None = None
    documents: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
