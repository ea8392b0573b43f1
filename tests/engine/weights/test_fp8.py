"""The cpu backend keeps the weights of an FP8 checkpoint in one byte, with the checkpoint's values."""

from contextlib import closing

import numpy as np
import pytest

from engine import LLM
from engine.backends.cpu.abi import STORAGE
from engine.backends.cpu.context import NativeContext
from tests.engine.api_helpers import oracle, probed_logprobs, prompt_logprobs
from tests.engine.checkpoints import CASES, PROMPT
from tests.engine.quantized_cases import QUANTIZED_CASES, SIZES

OPTIONS = {"skip_tokenizer_init": True, "backend": "cpu", "enable_weight_cache": False}
FP8_CASES = ["compressed-fp8", "compressed-fp8-rows", "compressed-fp8-blocks"]


def block_fp8(rows, columns):
    return {"quant_method": "fp8", "weight_block_size": [rows, columns]}


# A head has two scale blocks of rows in kv_b_proj, and that matrix is read both as it is stored and transposed.
DEEPSEEK = CASES["deepseek"].but(
    quantization_config=block_fp8(64, 64),
    hidden_size=128,
    intermediate_size=256,
    moe_intermediate_size=64,
    num_attention_heads=2,
    num_key_value_heads=2,
    q_lora_rank=72,
    kv_lora_rank=128,
    qk_nope_head_dim=128,
    v_head_dim=64,
)
LLAMA = CASES["llama"].but(**SIZES, quantization_config=block_fp8(128, 128))


@pytest.fixture(autouse=True)
def without_amx(monkeypatch):
    """Makes the engine choose formats as it does on a CPU without AMX."""
    monkeypatch.setattr(NativeContext, "is_built_for_amx", False)


def storages(llm, module=""):
    """Returns the names of the packed formats of the projections whose name contains `module`."""
    name_of = {code: name for name, code in STORAGE.items()}
    found = set()
    for matrix, packed in llm._engine.backend._weights.packed.items():
        if "_proj" in matrix.parts[0].name and module in matrix.parts[0].name:
            found.add(name_of[packed.storage])
    return found


def plain_matrices(llm):
    """Returns the loaded values of each matrix that is not gated."""
    matrices = [matrix for group in llm._engine.program.matrix_groups for matrix in group if not matrix.gated]
    return {matrix: llm._engine.backend.matrix(matrix) for matrix in matrices}


@pytest.mark.parametrize("name", FP8_CASES)
def test_each_kind_of_scale_is_kept_at_about_the_size_on_disk(tmp_path, name):
    folder = QUANTIZED_CASES[name].write(tmp_path)
    with LLM(folder, **OPTIONS) as llm, LLM(folder, dtype="float32", **OPTIONS) as exact:
        assert storages(llm) == {"fp8"}
        assert all(map(np.array_equal, plain_matrices(llm).values(), plain_matrices(exact).values()))
        assert llm._engine.weight_bytes < 1.1 * (folder / "model.safetensors").stat().st_size
        assert np.abs(probed_logprobs(llm) - oracle("quantized")[name]["logprobs"]).mean() < 0.02


def test_experts_and_mla_keep_the_checkpoints_values(tmp_path):
    tensors = DEEPSEEK.tensors()
    with LLM(DEEPSEEK.write(tmp_path), **OPTIONS) as llm:
        assert storages(llm) == {"fp8"}
        for matrix, found in plain_matrices(llm).items():
            shards = []
            for part in matrix.parts:
                shard = tensors[part.name][np.ix_(*(shard.indices for shard in part.shards))]
                shards.append(shard.T if part.transposed else shard)
            assert np.array_equal(found, np.concatenate(shards)), matrix.parts[0].name


def test_an_fp8_cache_scales_fp8_weights_as_it_scales_floats(tmp_path):
    folder, options = DEEPSEEK.write(tmp_path), {"kv_cache_dtype": "fp8", **OPTIONS}
    with LLM(folder, **options) as llm, LLM(folder, dtype="float32", **options) as exact:
        assert storages(llm) == {"fp8"}
        assert all(map(np.array_equal, plain_matrices(llm).values(), plain_matrices(exact).values()))


def test_logprobs_do_not_depend_on_the_chunks_of_a_prompt(tmp_path):
    folder = DEEPSEEK.write(tmp_path)
    with LLM(folder, **OPTIONS) as whole, LLM(folder, max_num_batched_tokens=1, threads=1, **OPTIONS) as chunked:
        assert np.array_equal(prompt_logprobs(whole, PROMPT), prompt_logprobs(chunked, PROMPT))


@pytest.mark.parametrize(
    ("block_columns", "expected"), [(128, "fp8"), (192, "fp8"), (96, "bfloat16"), (32, "bfloat16")]
)
def test_a_matrix_is_widened_if_a_packed_group_would_need_two_scales(tmp_path, block_columns, expected):
    case = CASES["llama"].but(**SIZES, quantization_config=block_fp8(16, block_columns))
    with LLM(case.write(tmp_path), **OPTIONS) as llm:
        assert storages(llm, "down_proj") == {expected}


@pytest.mark.parametrize(
    "option", [{"dtype": "bfloat16"}, {"quantization": "wint8"}, {"quantization": "wint4"}], ids=str
)
def test_a_format_that_the_user_asks_for_replaces_fp8(tmp_path, option):
    with LLM(QUANTIZED_CASES["compressed-fp8-blocks"].write(tmp_path), **OPTIONS, **option) as llm:
        assert storages(llm) == set(option.values())


def test_a_build_for_amx_widens_fp8(tmp_path, monkeypatch):
    monkeypatch.setattr(NativeContext, "is_built_for_amx", True)
    with LLM(QUANTIZED_CASES["compressed-fp8-blocks"].write(tmp_path), **OPTIONS) as llm:
        assert storages(llm) == {"bfloat16"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        pytest.param(DEEPSEEK, 2, id="experts and MLA"),
        # The second rank's columns of down_proj start in the middle of a scale block, but where a packed group does.
        pytest.param(LLAMA, 2, id="within a block"),
        pytest.param(LLAMA, 4, id="within a group"),
    ],
)
def test_several_ranks_match_the_dequantised_model(tmp_path, monkeypatch, case, ranks):
    monkeypatch.undo()  # the ranks' processes would not see the patch
    with closing(NativeContext(threads=1)) as context:
        if context.is_built_for_amx:
            pytest.skip("a build for AMX widens FP8")
    plain = case.but(quantization_config=None).write(tmp_path / "plain", case.tensors())
    options = {"kv_cache_dtype": "float32", "tensor_parallel_size": ranks, **OPTIONS}
    with LLM(case.write(tmp_path), **options) as llm, LLM(plain, **options) as exact:
        error = np.abs(prompt_logprobs(llm, PROMPT) - prompt_logprobs(exact, PROMPT))
        size_ratio = llm._engine.weight_bytes / exact._engine.weight_bytes
    assert np.median(error) < 0.02
    assert size_ratio < 0.45  # bfloat16 would be half of the plain model's float32
