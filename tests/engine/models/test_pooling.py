"""Embedding models and rerankers, against sentence-transformers."""

import json

import numpy as np
import pytest

from engine import LLM, EngineError
from tests.engine.api_helpers import all_pages_are_free, edit_json, ids, oracle, refusal
from tests.engine.pooling_cases import POOLING_CASES, QUERY, REAL_EMBEDDING_MODELS, REAL_RERANKER, TEXTS

EXPECTED = oracle("pooling")
CUT = {"truncate_prompt_tokens": -1}


def embed(llm, texts=TEXTS, **options):
    return np.array([result.outputs.embedding for result in llm.embed(texts, **CUT | options)])


def score(llm):
    """The pairs that the oracle has scored."""
    results = llm.score(QUERY, TEXTS, **CUT) + llm.score([TEXTS[-1]] * 2, [QUERY, TEXTS[-1][1:]], **CUT)
    return np.array([result.outputs.score for result in results])


def run(name, folder, **options):
    case = POOLING_CASES[name]
    with LLM(case.write(folder), **options) as llm:
        values = score(llm) if case.is_reranker else embed(llm)
        assert all_pages_are_free(llm)
    return values


@pytest.fixture
def bert(tmp_path):
    return POOLING_CASES["bert-mean"].write(tmp_path)


@pytest.mark.parametrize("name", POOLING_CASES)
def test_float32_matches_sentence_transformers(name, backend, tmp_path, caplog):
    np.testing.assert_allclose(run(name, tmp_path, backend=backend, dtype="float32"), EXPECTED[name], atol=1e-4)
    assert "unused" not in caplog.text and "assumed" not in caplog.text


@pytest.mark.full
@pytest.mark.parametrize("name", POOLING_CASES)
def test_tensor_parallelism_matches_sentence_transformers(name, tmp_path):
    values = run(name, tmp_path, backend="cpu", dtype="float32", tensor_parallel_size=2)
    np.testing.assert_allclose(values, EXPECTED[name], atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("options", [{"backend": "cpu"}, {"backend": "paddle"}, {"dtype": "auto"}], ids=str)
@pytest.mark.parametrize("model", REAL_EMBEDDING_MODELS)
def test_published_embedding_models_match_sentence_transformers(model, options, caplog):
    with LLM(model, **{"dtype": "float32"} | options) as llm:
        embeddings = embed(llm)
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx(1, abs=1e-5)
    assert (embeddings * EXPECTED[model]).sum(axis=1).min() >= 0.9999
    assert "unused" not in caplog.text


@pytest.mark.full
@pytest.mark.parametrize("backend", ["cpu", "paddle"])
def test_the_published_reranker_matches_sentence_transformers(backend):
    with LLM(REAL_RERANKER, backend=backend, dtype="float32") as llm:
        assert score(llm) == pytest.approx(EXPECTED[REAL_RERANKER], abs=1e-3)


@pytest.mark.parametrize("name", ["bert-mean", "qwen3-last-token"])
@pytest.mark.parametrize("quantization", [None, "wint8"])
def test_an_embedding_does_not_depend_on_its_batch(name, quantization, tmp_path):
    """The small pool makes prompts wait, and the small budget cuts the decoder's into chunks."""
    folder = POOLING_CASES[name].write(tmp_path)
    texts = [TEXTS[-1][:length] for length in (68, 3, 67, 20, 41, 1, 68)]
    with LLM(folder, backend="cpu", quantization=quantization) as llm:
        alone = np.concatenate([embed(llm, text) for text in texts])
        assert np.array_equal(embed(llm, texts), alone)
    tight = {"max_num_batched_tokens": 70 if name == "bert-mean" else 9, "num_gpu_blocks_override": 8}
    with LLM(folder, backend="cpu", quantization=quantization, **tight) as llm:
        assert np.array_equal(embed(llm, texts), alone)


def test_an_embedding_model_scores_by_cosine_similarity(tmp_path):
    vectors = np.array(EXPECTED["bert-max-lower-case"])[:3]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    with LLM(POOLING_CASES["bert-max-lower-case"].write(tmp_path), dtype="float32") as llm:
        scores = [result.outputs.score for result in llm.score(TEXTS[0], TEXTS[:3])]
    assert scores == pytest.approx(vectors @ vectors[0], abs=1e-4)


def test_token_ids_and_shorter_embeddings(bert):
    with LLM(bert, dtype="float32", hf_overrides={"is_matryoshka": True}) as llm:
        (whole,) = llm.embed(TEXTS[0])
        assert llm.embed(ids(whole.prompt_token_ids)) == [whole]
        first = np.array(whole.outputs.embedding[:8])
        assert embed(llm, TEXTS[0], dimensions=8)[0] == pytest.approx(first / np.linalg.norm(first), abs=1e-6)
        assert llm.embed("abc" * 9000, truncate_prompt_tokens=3)[0].prompt_token_ids == [1, 259, 2]


def test_truncate_dim_shortens_embeddings_unless_a_request_gives_dimensions(bert):
    (bert / "config_sentence_transformers.json").write_text('{"truncate_dim": 8}')
    whole = np.array(EXPECTED["bert-mean"])
    short = whole[:, :8] / np.linalg.norm(whole[:, :8], axis=1, keepdims=True)
    with LLM(bert, dtype="float32") as llm:
        np.testing.assert_allclose(embed(llm), short, atol=1e-4)
        np.testing.assert_allclose(embed(llm, dimensions=72), whole, atol=1e-4)
        assert llm.score(TEXTS[0], TEXTS[1])[0].outputs.score == pytest.approx(short[0] @ short[1], abs=1e-4)


@pytest.fixture
def uncased_bert(bert):
    """Its tokeniser has the normaliser and the pre-tokeniser of a real BERT, which drops spaces."""
    flags = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    stages = {"normalizer": {"type": "BertNormalizer", **flags}, "pre_tokenizer": {"type": "BertPreTokenizer"}}
    edit_json(bert / "tokenizer.json", **stages)
    return bert


def test_truncation_keeps_text_that_follows_a_long_run_of_spaces(uncased_bert):
    with LLM(uncased_bert) as llm:
        assert llm.embed(" " * 20_000 + "x", **CUT)[0].prompt_token_ids == llm.embed("x")[0].prompt_token_ids


def test_a_berts_tokenizer_config_decides_on_lower_case_as_in_transformers(uncased_bert):
    for do_lower_case in True, False:
        edit_json(uncased_bert / "tokenizer_config.json", tokenizer_class="BertTokenizer", do_lower_case=do_lower_case)
        with LLM(uncased_bert) as llm:
            upper, lower = llm.embed(["X", "x"])
        assert (upper.prompt_token_ids == lower.prompt_token_ids) == do_lower_case


def test_a_checkpoint_without_settings_gives_the_mean_at_unit_length(bert, caplog):
    (bert / "modules.json").unlink()
    with LLM(bert, dtype="float32") as llm:
        np.testing.assert_allclose(embed(llm, TEXTS[:4]), EXPECTED["bert-mean"][:4], atol=1e-4)
    assert "the pooling mode 'mean' is assumed" in caplog.text


def test_bad_calls_are_refused(bert, llm, tmp_path):
    with LLM(bert) as embedder, LLM(POOLING_CASES["bert-reranker"].write(tmp_path / "reranker")) as reranker:
        calls = {
            "71 tokens, but max_model_len is 70.*truncate_prompt_tokens": lambda: embedder.embed("x" * 69),
            "20000 characters, but max_model_len.*truncate_prompt_tokens": lambda: embedder.embed("x" * 20_000),
            "not trained for shorter embeddings": lambda: embedder.embed("x", dimensions=8),
            "check_embedding_ctx_length=False": lambda: embedder.embed(ids([5, 6, 7])),
            "a token id in the input": lambda: embedder.embed(ids([1, 9999, 2])),
            "expected text": lambda: embedder.embed([7]),
            "must be above 2": lambda: embedder.embed("x", truncate_prompt_tokens=2),
            "truncate_prompt_tokens is 71": lambda: embedder.embed("x", truncate_prompt_tokens=71),
            "generates no text; it gives embeddings": lambda: embedder.generate("x"),
            "generates no text; it gives scores": lambda: reranker.chat([{"role": "user", "content": "x"}]),
            "is a reranker": lambda: reranker.embed("x"),
            "2 queries for 3 documents": lambda: reranker.score(["a", "b"], ["a", "b", "c"]),
            "at least one document": lambda: reranker.score("a", []),
            "expected a string": lambda: reranker.score("a", [None]),
            "this model generates text": lambda: llm.embed("x"),
        }
        for message, call in calls.items():
            with pytest.raises(EngineError, match=message):
                call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": {"method": "ngram"}}, "generates no tokens"),
        ({"enable_lora": True}, "leave out enable_lora"),
        ({"max_num_batched_tokens": 69}, "raise it to 70"),
        ({"hf_overrides": {"position_embedding_type": "relative_key"}}, "position_embedding_type"),
        ({"hf_overrides": {"architectures": ["BertForSequenceClassification"]}}, "2 labels"),
    ],
)
def test_what_cannot_run_is_refused_at_the_start(bert, options, message):
    assert message in refusal(bert, **options)


def test_settings_that_would_be_ignored_are_refused(bert):
    edit_json(bert / "1_Pooling/config.json", pooling_mode_mean_tokens=False, pooling_mode_weightedmean_tokens=True)
    assert "weightedmean" in refusal(bert)
    modules = json.loads((bert / "modules.json").read_text())
    modules.append({"path": "3_Dense", "type": "sentence_transformers.models.Dense"})
    (bert / "modules.json").write_text(json.dumps(modules))
    assert "Dense" in refusal(bert)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modality_config": {"text": {}, "message": {}}}, "expects each text in its chat template"),
        ({"processing_kwargs": {"text": {"add_special_tokens": False}}}, "processing_kwargs is"),
    ],
)
def test_settings_that_change_the_models_input_are_refused(bert, settings, message):
    edit_json(bert / "sentence_bert_config.json", **settings)
    assert message in refusal(bert)
