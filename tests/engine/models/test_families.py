"""Every family, on every backend, against transformers."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from engine import LLM
from engine.models import FAMILIES
from tests.engine.api_helpers import complete, edit_json, greedy, oracle, probed_logprobs, prompt_logprobs, refusal
from tests.engine.backends.cpu.harness import has_int16_accumulators
from tests.engine.checkpoints import CASE_OPTIONS, CASES, PROMPT
from tests.engine.image_cases import IDEFICS3
from tests.engine.pooling_cases import POOLING_CASES

EXPECTED = oracle("families")


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def error(llm, name):
    return np.abs(probed_logprobs(llm) - EXPECTED[name]["logprobs"])


def test_every_family_has_a_case():
    cases = [*CASES.values(), *(case.model for case in POOLING_CASES.values()), IDEFICS3]
    assert {case.family for case in cases} == {family.model_type for family in FAMILIES}


def test_the_family_in_the_contributing_page_runs(folder, monkeypatch):
    """With RoPE in every layer it is Llama, so Llama's oracle applies."""
    page = (Path(__file__).parents[3] / "docs/contributing.md").read_text()
    example = {}
    exec(re.search(r"## Add a model family.*?```python\n(.*?)```", page, re.DOTALL)[1], example)
    monkeypatch.setattr("engine.models.FAMILIES", [example["FAMILY"]])
    for rope_layers, is_llama in ([1, 1, 1], True), ([1, 0, 1], False):
        settings = {"architectures": ["SmolLM3ForCausalLM"], "rope_theta": 10_000, "no_rope_layers": rope_layers}
        edit_json(folder / "config.json", **settings)
        with LLM(folder, dtype="float32") as llm:
            assert (error(llm, "llama").max() < 1e-3) == is_llama


@pytest.mark.parametrize("name", CASES)
def test_float32_matches_transformers(checkpoint, backend, name):
    with LLM(
        checkpoint(name), backend=backend, dtype="float32", max_num_batched_tokens=32, **CASE_OPTIONS.get(name, {})
    ) as llm:
        assert error(llm, name).max() < 1e-3
        assert complete(llm, PROMPT, greedy(12)).token_ids == EXPECTED[name]["greedy"]


@pytest.mark.parametrize("name", ["llama-tied-bf16-sharded", "llama-biases-fp16", "qwen3"])
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "bfloat16"])
def test_sixteen_bit_weights_and_cache_stay_close(checkpoint, backend, name, kv_cache_dtype):
    with LLM(checkpoint(name), backend=backend, kv_cache_dtype=kv_cache_dtype) as llm:
        assert error(llm, name).mean() < 0.02


@pytest.mark.parametrize(("dtype", "least", "most"), [("bfloat16", 1e-3, 0.03), ("float16", 1e-4, 4e-3)])
def test_a_narrower_dtype_rounds_the_weights(checkpoint, backend, dtype, least, most):
    with LLM(checkpoint(), backend=backend, dtype=dtype, kv_cache_dtype="float32") as llm:
        assert least < error(llm, "llama").mean() < most


def rounded(matrix, bits):
    """To the nearest of 2 ** bits levels, with a scale for each 32 columns."""
    groups = np.split(matrix.astype(np.float32), range(32, matrix.shape[1], 32), axis=1)
    steps = [np.abs(group).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 0.5) for group in groups]
    return np.hstack([np.round(group / step) * step for group, step in zip(groups, steps, strict=True)])


@pytest.mark.parametrize("name", ["llama-biases-fp16", "qwen3", "ernie-biases", "qwen3-moe", "deepseek"])
@pytest.mark.parametrize(("bits", "allowance"), [(8, 2), (4, 1.2)])
def test_quantised_weights_are_about_as_good_as_rounded_ones(checkpoint, kernels, tmp_path, name, bits, allowance):
    """Random weights have no outliers to tame. At 8 bits the inputs' rounding may add as much as the weights'."""
    tensors = {key: rounded(x, bits) if x.ndim == 2 else x for key, x in CASES[name].tensors().items()}
    tensors |= {key: x for key, x in CASES[name].tensors().items() if key.endswith("mlp.gate.weight")}  # routers stay
    with LLM(CASES[name].write(tmp_path, tensors), dtype="float32", skip_tokenizer_init=True) as llm:
        plain = error(llm, name).mean()
    with LLM(checkpoint(name), quantization=f"wint{bits}") as llm:
        assert plain / 2 < error(llm, name).mean() < plain * allowance


@pytest.mark.parametrize(
    ("quantization", "acc16_bits", "acc32_bits"), [("wint8", 8.25, 8.0625), ("wint4", 4.5, 4.4375)]
)
def test_quantisation_shrinks_the_experts(tmp_path, quantization, acc16_bits, acc32_bits):
    def weight_bytes(size):
        case = CASES["qwen3-moe"].but(hidden_size=256, moe_intermediate_size=size)
        with LLM(case.write(tmp_path), quantization=quantization, skip_tokenizer_init=True) as llm:
            return llm._engine.weight_bytes

    bits_per_weight = 8 * (weight_bytes(512) - weight_bytes(256)) / (3 * 11 * 3 * 256 * 256)
    assert bits_per_weight == (acc16_bits if has_int16_accumulators() else acc32_bits)


@pytest.mark.parametrize("name", ["qwen3", "mistral-window", "afmoe", "deepseek", "gemma3"])
def test_an_fp8_cache_takes_a_byte_a_value_and_paddle_rounds_it_alike(checkpoint, name):
    def run(backend, kv_cache_dtype):
        with LLM(checkpoint(name), backend=backend, dtype="float32", kv_cache_dtype=kv_cache_dtype) as llm:
            return prompt_logprobs(llm, PROMPT), llm._engine.backend.read_kv([0], 16)[0].size

    (exact, full_page), (native, page), (reference, paddle_page) = (
        run("cpu", "auto"),
        run("cpu", "fp8"),
        run("paddle", "fp8"),
    )
    assert page == paddle_page == full_page / 4
    assert np.median(np.abs(native - reference)) < 1e-4 < np.median(np.abs(native - exact)) < 0.25


def test_a_matrix_whose_parts_differ_in_dtype_loses_nothing(tmp_path, backend):
    case = CASES["llama-biases-fp16"]
    tensors = {
        name: values.astype("float32") if "k_proj" in name else values for name, values in case.tensors().items()
    }
    folder = case.write(tmp_path, tensors)
    with LLM(folder, backend=backend, kv_cache_dtype="float32", skip_tokenizer_init=True) as llm:
        assert error(llm, "llama-biases-fp16").max() < 1e-3


@pytest.mark.parametrize(
    "name", ["gpt2", "gpt-oss-mxfp4", *map(full, ["granite-moe", "gemma3", "phi3-window", "gpt-oss"])]
)
def test_three_ranks_match_transformers(checkpoint, name):
    with LLM(checkpoint(name), dtype="float32", tensor_parallel_size=3) as llm:
        assert error(llm, name).max() < 1e-3


@pytest.mark.full
def test_expert_parallel_ranks_each_add_their_own_experts_biases(checkpoint):
    with LLM(checkpoint("gpt-oss"), dtype="float32", tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        assert error(llm, "gpt-oss").max() < 1e-3


def test_longrope_keeps_to_the_trained_length_unless_a_longer_one_is_asked_for(checkpoint):
    with LLM(checkpoint("phi3-longrope")) as llm:
        assert llm._engine.input_processor.max_model_len == 64
    assert "only 256 positions" in refusal(checkpoint("phi3-longrope"), max_model_len=257)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_language_model_of_a_multimodal_gemma_runs_alone(tmp_path, caplog, prefix):
    case = CASES["gemma3"]
    tensors = {prefix + name.removeprefix("model."): values for name, values in case.tensors().items()}
    case.write(tmp_path, tensors | {"vision_tower.probe": np.ones(3, np.float32)})
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": case.config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with LLM(tmp_path, dtype="float32", skip_tokenizer_init=True) as llm:
        assert error(llm, "gemma3").max() < 1e-3
    assert "unused" not in caplog.text


@pytest.mark.parametrize("name", ["gpt2", "phi3-window"])
def test_an_fp8_cache_is_refused_where_the_weights_give_it_no_scale(checkpoint, name):
    assert "leave kv_cache_dtype out" in refusal(checkpoint(name), kv_cache_dtype="fp8")
