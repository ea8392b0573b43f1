"""SmolLM2-135M-Instruct and other checkpoints from the hub, against transformers."""

from pathlib import Path

import numpy as np
import pytest

from engine import LLM, SamplingParams
from tests.engine.api_helpers import ids, oracle, prompt_logprobs
from tests.engine.checkpoints import OTHER_REAL_MODELS, REAL_MODEL

EXPECTED = oracle("smollm2")
GPL = Path("/usr/share/common-licenses/GPL-3")
PARAMS = SamplingParams(temperature=0, max_tokens=24, logprobs=0)


def test_float32_text_and_logprobs_match_transformers(backend):
    assert_matches_transformers(REAL_MODEL, EXPECTED, backend)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["cpu", "paddle"])
@pytest.mark.parametrize("name", OTHER_REAL_MODELS)
def test_the_other_published_checkpoints_match_transformers(name, backend, caplog):
    assert_matches_transformers(OTHER_REAL_MODELS[name], oracle(name), backend)
    assert "unused" not in caplog.text


def assert_matches_transformers(model, answers, backend):
    with LLM(model, backend=backend, dtype="float32", max_model_len=256) as llm:
        outputs = llm.generate([expected["prompt"] for expected in answers.values()], PARAMS)
    for output, expected in zip(outputs, answers.values(), strict=True):
        (made,) = output.outputs
        assert output.prompt_token_ids == expected["prompt_token_ids"]
        assert (made.token_ids, made.text) == (expected["token_ids"], expected["text"])
        logprobs = [row[token].logprob for row, token in zip(made.logprobs, made.token_ids, strict=True)]
        assert logprobs == pytest.approx(expected["logprobs"], abs=1e-3)


@pytest.mark.parametrize("quantization", [None, "wint8"])
def test_chat_uses_the_template_and_stops_by_itself(quantization):
    expected = EXPECTED["chat"]
    with LLM(REAL_MODEL, quantization=quantization) as llm:
        (output,) = llm.chat(expected["messages"], PARAMS)
        streamed = [piece.text for piece in llm.stream_chat(expected["messages"], PARAMS)]
    assert (output.prompt, output.prompt_token_ids) == (expected["prompt"], expected["prompt_token_ids"])
    assert output.outputs[0].text == "".join(streamed) == expected["text"] == "The capital of Japan is Tokyo."
    assert output.outputs[0].finish_reason == "stop"


def licence_logprobs(model, text, **options):
    """As llama-perplexity scores a text: the second half of each run of 512 tokens, here of the first two."""
    with LLM(model, **options) as llm:
        tokens = llm._engine.input_processor.tokenizer.encode(text.read_text())
        return np.concatenate([prompt_logprobs(llm, tokens[first : first + 512])[256:] for first in (0, 512)])


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "text", "q8_0", "q4_0"),
    [
        pytest.param(REAL_MODEL, Path(__file__).parents[3] / "LICENSE", 0.0041, 0.2077, id="135M"),
        pytest.param(
            *("HuggingFaceTB/SmolLM2-1.7B-Instruct", GPL, 0.0060, 0.5468),
            id="1.7B, whose attention has outliers",
            marks=[pytest.mark.full, pytest.mark.skipif(not GPL.exists(), reason=f"needs {GPL}")],
        ),
    ],
)
def test_quantised_weights_diverge_less_than_llama_cpps(model, text, q8_0, q4_0):
    """Its figures are from `benchmarks/engine/accuracy.py PEER --models MODEL --text TEXT --chunks 2`."""
    exact = licence_logprobs(model, text, dtype="float32")
    for quantization, most in ("wint8", q8_0), ("wint4", q4_0 * 2 / 3):
        found = licence_logprobs(model, text, quantization=quantization)
        assert 0 < (np.exp(exact) * (exact - found)).sum(axis=1, dtype=np.float64).mean() < most


@pytest.mark.full
@pytest.mark.parametrize("quantization", [None, "wint8", "wint4"])
def test_results_do_not_depend_on_company(quantization):
    prompts = [ids(case["prompt_token_ids"]) for case in EXPECTED.values()]
    params = SamplingParams(seed=1, max_tokens=12, ignore_eos=True, logprobs=5)
    with LLM(REAL_MODEL, quantization=quantization, threads=1, enable_prefix_caching=False) as llm:
        alone = [llm.generate(prompt, params)[0].outputs for prompt in prompts]
    crowded = {"max_num_batched_tokens": 23, "num_gpu_blocks_override": 6}
    with LLM(REAL_MODEL, quantization=quantization, threads=2, **crowded) as llm:
        assert [output.outputs for output in llm.generate(prompts * 2, params)] == alone * 2
        assert llm._engine.scheduler.preemptions
