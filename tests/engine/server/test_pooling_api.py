"""/v1/embeddings, /v1/rerank and /v1/score, against sentence-transformers."""

import numpy as np
import pytest

from tests.engine.api_helpers import oracle
from tests.engine.pooling_cases import POOLING_CASES, QUERY, TEXTS
from tests.engine.server.running import CHAT, COMPLETIONS, HELLO, eventually, route, serve

EMBEDDINGS, SCORES = oracle("pooling")["bert-mean"], oracle("pooling")["bert-reranker"][: len(TEXTS)]
CUT = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with serve(POOLING_CASES["bert-mean"].write(tmp_path_factory.mktemp("embedder")), "--dtype=float32") as server:
        yield server


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with serve(POOLING_CASES["bert-reranker"].write(tmp_path_factory.mktemp("reranker")), "--dtype=float32") as server:
        yield server


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_openais_client_gets_embeddings(embedder, options):
    response = embedder.client.embeddings.create(model="model", input=TEXTS * 20, extra_body=CUT, **options)
    assert [entry.index for entry in response.data] == list(range(100))
    np.testing.assert_allclose([entry.embedding for entry in response.data], EMBEDDINGS * 20, atol=1e-4)
    eventually(embedder.is_idle)


@pytest.mark.parametrize("text_or_tokens", ["a", [1, 100, 2], [[1, 100, 2]]])
def test_an_input_may_be_text_or_token_ids(embedder, text_or_tokens):
    body = {"input": text_or_tokens, "add_special_tokens": isinstance(text_or_tokens, str)}
    response = embedder.ask("/v1/embeddings", body).json
    assert response["data"][0]["embedding"] == pytest.approx(EMBEDDINGS[1], abs=1e-4)
    assert (response["model"], response["usage"]) == ("model", {"prompt_tokens": 3, "total_tokens": 3})


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking_puts_the_best_documents_first(reranker, path):
    body = {"query": QUERY, "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3, "max_tokens_per_doc": 4000}
    results = reranker.ask(path, body).json["results"]
    best = np.argsort(SCORES)[::-1][:3].tolist()
    assert [(result["index"], result["document"]["text"]) for result in results] == [(i, TEXTS[i]) for i in best]
    assert [result["relevance_score"] for result in results] == pytest.approx([SCORES[i] for i in best], abs=1e-4)


def test_only_coheres_route_cuts_a_long_document_unasked(reranker):
    body = {"query": QUERY, "documents": [TEXTS[-1]]}
    (result,) = reranker.ask("/v2/rerank", body).json["results"]
    assert result["relevance_score"] == pytest.approx(SCORES[-1], abs=1e-4)
    assert "truncate_prompt_tokens" in reranker.ask("/v1/rerank", body).error["message"]


def test_an_embedding_model_reranks_by_the_first_tokens_of_each_document(embedder):
    body = {"query": "a", "documents": ["a and more"], "max_tokens_per_doc": 1}
    assert embedder.ask("/v1/rerank", body).json["results"][0]["relevance_score"] == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("fields", [{"text_1": QUERY, "text_2": TEXTS}, {"queries": [QUERY] * 5, "documents": TEXTS}])
def test_scores_come_in_the_order_of_the_documents(reranker, fields):
    data = reranker.ask("/v1/score", fields | CUT).json["data"]
    assert [entry["score"] for entry in data] == pytest.approx(SCORES, abs=1e-4)


@pytest.mark.full
def test_the_router_forwards_these_routes(embedder):
    requests = {"/v1/embeddings": {"input": "a"}, "/v1/score": {"queries": "a", "documents": "b"}}
    with route([embedder]) as router:
        for path, body in requests.items():
            assert router.ask(path, body).json["data"] == embedder.ask(path, body).json["data"]
        assert router.ask("/v2/rerank", {"query": "a", "documents": ["b", "a"]}).json["results"][0]["index"] == 1


@pytest.mark.parametrize(
    ("path", "body", "param", "message"),
    [
        ("/v1/embeddings", {"input": TEXTS[-1]}, "input", "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input", "from 1 to 2048"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input", "mixes token ids"),
        ("/v1/embeddings", {"input": []}, "input", "empty"),
        # To OpenAI's tokeniser, this model's special tokens 1 and 2 are the characters " and #.
        ("/v1/embeddings", {"input": [[1, 34, 2]]}, "input", "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [34], "add_special_tokens": False}, "input", "another tokeniser's"),
        ("/v1/embeddings", {"input": "a", "add_special_tokens": False}, "add_special_tokens", "token ids"),
        ("/v1/embeddings", {"input": "a", "dimensions": 8}, "dimensions", "must be 72"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "expected"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents", "from 1 to 2048"),
        ("/v1/score", {"text_2": "a"}, "queries", "exactly one of queries and text_1"),
        (COMPLETIONS, {"prompt": "a"}, "prompt", "/v1/embeddings"),
        (CHAT, {"messages": HELLO}, None, "/v1/embeddings"),
    ],
)
def test_a_bad_request_is_refused(embedder, path, body, param, message):
    answer = embedder.ask(path, body)
    assert (answer.status, answer.error["param"]) == (400, param) and message in answer.error["message"]
