"""AWQ, GPTQ, compressed-tensors and FP8 checkpoints, against the weights that their own libraries dequantise."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from engine import LLM
from tests.engine.api_helpers import complete, edit_json, greedy, oracle, probed_logprobs, refusal
from tests.engine.checkpoints import CASES, PROMPT
from tests.engine.quantized_cases import INTEGER_CASES, QUANTIZED_CASES, SIZES
from tests.engine.server.running import COMPLETIONS
from tests.engine.server.test_disaggregation import cluster_of
from tests.engine.weights.gguf_files import write_gguf

EXPECTED = oracle("quantized")
OPTIONS = {"skip_tokenizer_init": True}
MODULE = "model.layers.0.mlp.down_proj"


def error(llm, name):
    return np.abs(probed_logprobs(llm) - EXPECTED[name]["logprobs"])


def plain_matrices(llm):
    """Returns the loaded values of each matrix that is not gated."""
    matrices = [matrix for group in llm._engine.program.matrix_groups for matrix in group if not matrix.gated]
    return [llm._engine.backend.matrix(matrix) for matrix in matrices]


@pytest.mark.parametrize("name", QUANTIZED_CASES)
def test_float32_matches_transformers_on_the_librarys_weights(tmp_path, caplog, name):
    with LLM(QUANTIZED_CASES[name].write(tmp_path), dtype="float32", **OPTIONS) as llm:
        assert error(llm, name).max() < 1e-3
    assert "unused" not in caplog.text


@pytest.mark.parametrize("name", INTEGER_CASES)
def test_the_integer_kernels_keep_the_stored_values(tmp_path, kernels, name):
    folder = INTEGER_CASES[name].write(tmp_path)
    with LLM(folder, **OPTIONS) as llm, LLM(folder, dtype="float32", **OPTIONS) as exact:
        for found, expected in zip(plain_matrices(llm), plain_matrices(exact), strict=True):
            assert np.array_equal(found, expected)
        assert llm._engine.weight_bytes < 1.1 * (folder / "model.safetensors").stat().st_size
        assert 0 < error(llm, name).mean() < 0.05  # the inputs are rounded to eight bits


def test_the_quantization_option_leaves_stored_integers_alone(tmp_path):
    folder = INTEGER_CASES["gptq-8-bit-rows"].write(tmp_path)
    with LLM(folder, **OPTIONS) as stored, LLM(folder, quantization="wint4", dtype="float16", **OPTIONS) as llm:
        same = list(map(np.array_equal, plain_matrices(stored), plain_matrices(llm)))
    assert same == [False, *[True] * 6, False]  # only the embedding and the head are floats in the checkpoint


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("awq", {"tensor_parallel_size": 2}),
        ("gptq", {"backend": "paddle"}),
        pytest.param("gptq-reordered", {"tensor_parallel_size": 2}, marks=pytest.mark.full),
        pytest.param("compressed-w8", {"tensor_parallel_size": 3}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_integer_checkpoints_run_on_several_ranks_and_on_paddle(tmp_path, name, options):
    with LLM(INTEGER_CASES[name].write(tmp_path), **OPTIONS, **options) as llm:
        assert error(llm, name).mean() < 0.05


def test_an_fp8_cache_scales_stored_integers_as_it_scales_floats(tmp_path):
    folder, options = INTEGER_CASES["awq"].write(tmp_path), {"kv_cache_dtype": "fp8", **OPTIONS}
    with LLM(folder, **options) as llm, LLM(folder, dtype="float32", **options) as exact:
        assert all(map(np.array_equal, plain_matrices(llm), plain_matrices(exact)))


def test_mxfp4_experts_stay_at_about_their_size_on_disk(tmp_path, kernels):
    folder = CASES["gpt-oss-mxfp4"].write(tmp_path)
    with LLM(folder, **OPTIONS) as llm:
        assert 0 < np.median(np.abs(probed_logprobs(llm) - oracle("families")["gpt-oss-mxfp4"]["logprobs"])) < 0.05
        assert llm._engine.weight_bytes < 1.1 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("method", [None, {"quant_algo": "FP8", "producer": {"name": "modelopt"}}])
def test_model_optimizers_fp8_loads_with_or_without_a_quantization_config(tmp_path, method):
    edit_json(QUANTIZED_CASES["compressed-fp8"].write(tmp_path) / "config.json", quantization_config=method)
    with LLM(tmp_path, dtype="float32", **OPTIONS) as llm:
        assert error(llm, "compressed-fp8").max() < 1e-3


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"version": "GEMV"}, "version is 'gemv'; expected one of 'gemm'"),
        ("awq", {"group_size": 64}, "but its quantisation implies"),
        ("gptq", {"bits": 3}, "bits is 3; expected one of 4, 8"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("compressed-w4", {"format": "nvfp4-pack-quantized"}, "format is 'nvfp4-pack-quantized'"),
        ("compressed-w4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "expected one of 'dense'"),
        ("compressed-w4", {"transform_config": {"config_groups": {}}}, "applies no such transforms"),
        ("compressed-fp8", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo is 'NVFP4'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_variant_that_is_not_implemented_is_refused(tmp_path, name, changes, message):
    case = QUANTIZED_CASES[name]
    edit_json(case.write(tmp_path) / "config.json", quantization_config=case.config["quantization_config"] | changes)
    assert message in refusal(tmp_path, **OPTIONS)


@pytest.mark.parametrize(
    ("tensor", "values", "message"),
    [
        ("qzeros", None, f"lacks the tensor {MODULE}.qzeros"),
        ("qweight", np.zeros((48, 128), np.float32), "qweight is F32; expected I32"),
        ("scales", np.ones((5, 128), np.float16), "has shape (5, 128), but its quantisation implies (6, 128)"),
        ("g_idx", np.zeros(384, np.int32), "does not put 64 columns into each group"),
    ],
    ids=["missing", "dtype", "shape", "groups"],
)
def test_a_damaged_module_is_named(tmp_path, tensor, values, message):
    case = INTEGER_CASES["gptq"]
    tensors = case.tensors() | {f"{MODULE}.{tensor}": values}
    case.write(tmp_path, {name: stored for name, stored in tensors.items() if stored is not None})
    assert message in refusal(tmp_path, **OPTIONS)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["awq", "gguf"])
def test_stored_integers_give_the_same_tokens_with_speculation_and_on_split_nodes(tmp_path, kind):
    model = INTEGER_CASES["awq"].write(tmp_path)
    if kind == "gguf":
        case = CASES["llama"].but(**SIZES)
        model = write_gguf(tmp_path / "model.gguf", case, lambda _: GGMLQuantizationType.Q4_0)
    with LLM(model, **OPTIONS) as llm:
        expected = complete(llm, PROMPT, greedy(24)).token_ids
    speculation = {"model": str(model), "adaptive": False}
    with LLM(model, speculative_config=speculation, **OPTIONS) as llm:
        assert complete(llm, PROMPT, greedy(24)).token_ids == expected
        assert llm._engine.speculator.stats.accepted > 0

    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    with cluster_of(model, 1, 1, "--skip-tokenizer-init") as cluster:
        assert cluster.settle().router.ask(COMPLETIONS, body).json["choices"][0]["token_ids"] == expected
