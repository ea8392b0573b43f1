"""An fp8 KV cache holds keys and values of any size, because each layer is scaled into its range."""

import numpy as np
import pytest

from engine import LLM
from engine.config import CacheLayout
from engine.program.weights import FP8_VALUES
from engine.worker.model_runner import EngineConfig
from tests.engine.api_helpers import prompt_logprobs
from tests.engine.checkpoints import CASES, PROMPT

# Multiplying the first of each pair by a number and dividing the second by it leaves the model's function unchanged.
PAIRS = {
    "llama": [("k_proj", "q_proj"), ("v_proj", "o_proj")],
    "qwen2": [("k_proj", "q_proj"), ("v_proj", "o_proj")],
    "afmoe": [("k_norm", "q_norm"), ("v_proj", "o_proj")],
    "deepseek": [("kv_a_layernorm", "kv_b_proj")],
}
OPTIONS = {"dtype": "float32", "skip_tokenizer_init": True, "threads": 1}


def logprobs(folder, **options):
    with LLM(folder, **OPTIONS | options) as llm:
        return prompt_logprobs(llm, PROMPT)


@pytest.mark.parametrize("backend_name", ["cpu", "paddle"])
@pytest.mark.parametrize("name", PAIRS)
def test_keys_and_values_far_beyond_fp8s_range_lose_no_accuracy(tmp_path, checkpoint, backend_name, name):
    tensors = CASES[name].tensors()
    for tensor_name, values in tensors.items():
        for larger, smaller in PAIRS[name]:
            values *= 4096 if larger in tensor_name else 1 / 4096 if smaller in tensor_name else 1
    exact, options = logprobs(checkpoint(name)), {"kv_cache_dtype": "fp8", "backend": backend_name}
    usual_error = np.abs(logprobs(checkpoint(name), **options) - exact).mean()
    assert np.abs(logprobs(CASES[name].write(tmp_path, tensors), **options) - exact).mean() < 1.1 * usual_error < 0.3


@pytest.mark.parametrize("name", ["qwen2", "glm", "afmoe-biases", "deepseek-biases-halves", "deepseek-block-fp8"])
def test_the_scales_leave_the_models_function_unchanged(checkpoint, monkeypatch, name):
    """The weights are scaled as for an fp8 cache, but the cache keeps float32."""
    exact = logprobs(checkpoint(name))
    monkeypatch.setattr(EngineConfig, "layout", lambda engine_config, plan: CacheLayout.for_plan(plan, "float32", 16))
    assert np.abs(logprobs(checkpoint(name), kv_cache_dtype="fp8") - exact).max() < 1e-4


def test_the_cache_uses_fp8s_range_without_reaching_its_end_whatever_the_ranks(checkpoint):
    def first_layer(ranks):
        with LLM(checkpoint("qwen2"), **OPTIONS, kv_cache_dtype="fp8", tensor_parallel_size=ranks) as llm:
            prompt_logprobs(llm, PROMPT)
            return llm._engine.backend.read_kv([0], 16)[0]

    rows = first_layer(1)
    assert 32 < np.abs(FP8_VALUES[rows]).max() < 448
    assert np.array_equal(rows, first_layer(2))
