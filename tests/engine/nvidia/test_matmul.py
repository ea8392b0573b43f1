"""Products in every format, with their norms, biases, gates and residuals; experts and their routing. Against NumPy."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from engine.backends.triton.device import GpuInfo
from engine.program import ops
from tests.engine.nvidia.op_runner import MINIMAL_SIZES, TINY, OpRunner, assert_close, rms_norm, rounded
from tests.engine.nvidia.quantization_reference import dequantised
from tests.regression.checkpoints import AFMOE, DEEPSEEK, GLM, Case
from tests.regression.devices import ON_GPU

FULL = pytest.mark.full
BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 64]}}
# A second layer, so that the first one's MLP takes every token.
MLP = replace(
    TINY.but(hidden_size=150, intermediate_size=37, head_dim=2, num_hidden_layers=2, mlp_bias=True),
    biased=("gate", "up", "down"),
)


def weights_of(case, name, dtype):
    """The values that a format stands for."""
    tensors = case.tensors()

    def matrix(one, kind=name):
        parts = [
            tensors[part.name][tuple(slice(cut.indices.start, cut.indices.stop) for cut in part.shards)]
            for part in one.parts
        ]
        values = np.vstack([own.T if part.transposed else own for own, part in zip(parts, one.parts, strict=True)])
        if kind in ("wint8", "wint4"):
            return dequantised(values, "wint8" if one.min_bits > 4 else kind)
        return values.astype(float) if kind == "fp8" else rounded(values, dtype)

    return tensors, matrix


def loaded(load, case, name, dtype, **options):
    case = replace(case.but(**BLOCKS) if name == "fp8" else case, dtype=dtype)
    runner = OpRunner(load(case, dtype="auto", quantization=name if name in ("wint8", "wint4") else None, **options))
    return runner, *weights_of(case, name, dtype)


def swiglu(y):
    gate, up = np.split(y, 2, axis=1)
    return gate / (1 + np.exp(-gate)) * up


QUICK = [("plain", "float32"), ("wint8", "bfloat16"), ("wint4", "float16"), ("fp8", "bfloat16")]
OTHERS = [("plain", "bfloat16"), ("plain", "float16"), ("wint8", "float16"), ("wint4", "bfloat16"), ("fp8", "float32")]
FORMATS = [*QUICK, *(pytest.param(*own, marks=FULL) for own in OTHERS)]


@pytest.mark.parametrize(("name", "dtype"), FORMATS)
@pytest.mark.parametrize(
    ("rows", "cores"), [(3, 4), *(pytest.param(*own, marks=FULL) for own in [(1, 1), (37, 1), (131, 9)])]
)
def test_an_mlp_and_the_next_norm(load, name, dtype, rows, cores):
    options = {"max_num_batched_tokens": max(rows, 4), "max_num_seqs": 1, "gpu_info": GpuInfo(80, cores, 163 << 10)}
    runner, tensors, matrix = loaded(load, MLP, name, dtype, **options)
    _, _, up, down, following, *_ = runner.ops(ops.Linear)
    assert runner.plan.weights[up.matrix].format == (dtype if name == "plain" else name)
    runner.set_step(rows)
    x = rms_norm(runner.feed(up.x), tensors[up.norm.gain.name], up.norm.eps)
    bias = np.concatenate([tensors[own.name] for own in up.bias])
    assert_close(runner.run(up), swiglu(x @ matrix(up.matrix).T + bias), dtype)

    expected = runner.feed(down.x) @ matrix(down.matrix).T + tensors[down.bias[0].name] + runner.feed(down.residual)
    assert_close(runner.run(down, following), expected, dtype)
    if "sum_partials" in runner.kernels:
        normed = runner.download(runner.lowering.normed_buffer(down.out)).reshape(-1, 150)[:rows]
        assert_close(normed, rms_norm(expected, tensors[following.norm.gain.name], following.norm.eps), dtype)


def test_many_rows_go_to_the_library_and_few_are_split_along_their_columns(load):
    runner, tensors, matrix = loaded(
        load, MLP.but(hidden_size=24, intermediate_size=150), "plain", "bfloat16", max_num_batched_tokens=65
    )
    _, _, _, down, following, *_ = runner.ops(ops.Linear)
    for rows, kernels in (65, ["library", "sum_partials"]), (2, ["matmul", "sum_partials"]):
        runner.set_step(rows)
        expected = runner.feed(down.x) @ matrix(down.matrix).T + tensors[down.bias[0].name] + runner.feed(down.residual)
        assert_close(runner.run(down, following), expected, "bfloat16")
        assert runner.kernels == kernels
        normed = runner.download(runner.lowering.normed_buffer(down.out)).reshape(-1, 24)[:rows]
        assert_close(normed, rms_norm(expected, tensors[following.norm.gain.name], following.norm.eps), "bfloat16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_fp8_code_is_multiplied_and_looked_up_exactly(load, dtype):
    codes = np.arange(256, dtype=np.uint8).reshape(8, 32)
    codes[codes & 127 == 127] = 0  # NaN
    case = replace(
        TINY.but(hidden_size=32, head_dim=4, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 32]}),
        dtype=dtype,
    )
    tensors = case.but(quantization_config=None).tensors()
    for name in "qkv":
        own = f"model.layers.0.self_attn.{name}_proj.weight"
        tensors |= {
            own: codes[: len(tensors[own])].view(ml_dtypes.float8_e4m3fn),
            f"{own}_scale_inv": np.ones((1, 1), np.float32),
        }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("engine.program.weights.StoredFormat.float_dtype", dtype)
        runner = OpRunner(load(case, tensors, dtype="auto", max_num_batched_tokens=32))
    qkv, values = replace(runner.ops(ops.Linear)[0], norm=None), codes.view(ml_dtypes.float8_e4m3fn).astype(float)
    runner.set_step(32)
    runner.feed(qkv.x, np.eye(32))
    assert np.array_equal(runner.run(qkv).T[:8], values) and np.array_equal(
        runner.backend.matrix(qkv.matrix)[:8], values
    )


@pytest.mark.parametrize("name", ["wint8", "wint4"])
def test_quantised_weights_are_as_numpy_makes_them_and_as_small_as_said(load, name):
    case = TINY.but(hidden_size=200, head_dim=2)
    tensors = case.tensors()
    tensors["model.layers.0.self_attn.q_proj.weight"][1, :128] = 0
    llm = load(case, tensors, dtype="auto", quantization=name)
    runner, stored = OpRunner(llm), np.vstack([tensors[f"model.layers.0.self_attn.{own}_proj.weight"] for own in "qkv"])
    qkv = runner.ops(ops.Linear)[0].matrix
    found, packed = runner.backend.matrix(qkv), runner.plan.weights[qkv]
    assert np.allclose(found, dequantised(stored, name), atol=1e-6)
    assert np.linalg.norm(found - stored) < {"wint8": 0.01, "wint4": 0.1}[name] * np.linalg.norm(stored)
    assert 8 * (packed.values.nbytes + packed.scales.nbytes) / (8 * 256) == {"wint8": 8.25, "wint4": 4.5}[name]


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8", "bfloat16"), *(pytest.param(*own, marks=FULL) for own in QUICK[:3])]
)
def test_each_head_has_its_own_matrix(load, name, dtype, monkeypatch):
    monkeypatch.setitem(BLOCKS, "quantization_config", {"quant_method": "fp8", "weight_block_size": [32, 32]})
    sizes = {
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "qk_nope_head_dim": 40,
        "v_head_dim": 24,
        "kv_lora_rank": 70,
    }
    runner, _, matrix = loaded(
        load, replace(DEEPSEEK, sparse=()).but(**MINIMAL_SIZES, **sizes, q_lora_rank=None), name, dtype
    )
    runner.set_step(3)
    for op in runner.ops(ops.HeadLinear):
        assert runner.plan.weights[op.heads[0]].format == (dtype if name == "plain" else name.replace("4", "8"))
        shares = zip(np.split(runner.feed(op.x), 3, axis=1), op.heads, strict=True)
        assert_close(runner.run(op), np.hstack([x[:, : own.columns] @ matrix(own).T for x, own in shares]), dtype)


def sparse(case, **settings):
    first = {"first_k_dense_replace": 0, "num_dense_layers": 0, "num_hidden_layers": 1, "head_dim": 4}
    return replace(case, sparse=(0,)).but(**MINIMAL_SIZES | first | settings)


QWEN = Case("qwen3_moe", {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 3})


def routed(logits, moe, bias):
    scores = np.exp(logits) / (np.exp(logits).sum() if moe.scoring == "softmax" else 1 + np.exp(logits))
    merits = (scores + bias).reshape(moe.groups, -1)
    merits[np.argsort(-np.sort(merits)[:, -2:].sum(axis=1), kind="stable")[moe.active_groups :]] = -np.inf
    chosen = np.argsort(-merits.ravel(), kind="stable")[: moe.active]
    total = max(scores[chosen].sum(), moe.norm_floor) if moe.norm_floor else 1
    return np.concatenate([chosen, scores[chosen] / total * moe.scale])


@pytest.mark.parametrize(
    "case",
    [sparse(GLM, n_routed_experts=9, n_group=3), sparse(QWEN), pytest.param(sparse(AFMOE), marks=FULL)],
    ids=["groups", "softmax", "plain"],
)
def test_routing_with_ties_and_with_nan(load, case):
    runner = OpRunner(load(case))
    (op,), num_rows = runner.ops(ops.Route), 6
    runner.set_step(num_rows)
    logits = 2 * runner.rng.standard_normal((num_rows, op.moe.experts))
    logits[-2:] = [[0], [np.nan]]
    logits = runner.feed(op.x, logits)
    found, bias = runner.run(op), case.tensors()[op.bias.name] if op.bias else 0
    assert np.allclose(found[:-1], [routed(row, op.moe, bias) for row in logits[:-1]], atol=1e-5)
    assert len({*found[-1, : op.moe.active]} & {*range(op.moe.experts)}) == op.moe.active


@pytest.mark.parametrize(
    ("name", "dtype"), [QUICK[1], *(pytest.param(*own, marks=FULL) for own in (QUICK[0], *QUICK[2:]))]
)
@pytest.mark.parametrize("rows", [19, pytest.param(1, marks=FULL), pytest.param(530, marks=FULL)])
def test_experts_with_many_tokens_with_none_and_on_another_rank(load, name, dtype, rows):
    """Expert 2 fills more than a tile, and nobody chooses 1. Experts 0 and 6 are another rank's."""
    case = sparse(QWEN, moe_intermediate_size=35, num_hidden_layers=2, mlp_only_layers=[1], num_experts=5)
    runner, tensors, matrix = loaded(load, case, name, dtype, max_num_batched_tokens=rows + 9)
    op = replace(runner.ops(ops.Experts)[0], first_expert=1)
    runner.set_step(rows + 9)
    runner.feed(op.routes, np.ones((rows + 9, 4)))  # what an earlier step left in the padding rows
    runner.set_step(rows)
    chosen = np.stack([np.full(rows, 2), np.resize([5, 0, 3, 6, 3], rows)], axis=1)
    weights = runner.feed(op.routes, np.hstack([chosen, runner.rng.random((rows, 2))]))[:, 2:]
    x = runner.feed(op.x)
    expected, normed = x.copy(), rms_norm(x, tensors[op.norm.gain.name], op.norm.eps)
    for expert in range(5):
        part = swiglu(normed @ matrix(op.ups[expert]).T) @ matrix(op.downs[expert]).T
        expected += part * (weights * (chosen == expert + 1)).sum(axis=1, keepdims=True)
    assert_close(runner.run(op), expected, dtype)
    counts = runner.download(runner.plan.arena.reserve("expert_counts", 5, "int32"))
    assert counts.tolist() == [(chosen == expert).sum() for expert in range(1, 6)], "a padding row has chosen an expert"


def test_a_router_keeps_float32_weights_and_scores_in_a_16_bit_model(load):
    case = sparse(QWEN, hidden_size=40)
    runner = OpRunner(load(case, dtype="bfloat16"))
    router = replace(next(op for op in runner.ops(ops.Linear) if op.out is runner.ops(ops.Route)[0].x), norm=None)
    runner.set_step(3)
    expected = runner.feed(router.x) @ case.tensors()[router.matrix.parts[0].name].T
    assert_close(runner.run(router), expected, "float32")


def test_the_embedding_of_a_ranks_rows_and_of_tokens_that_are_still_on_the_device(load):
    runner, _, matrix = loaded(load, TINY.but(hidden_size=150, head_dim=2), "wint8", "float16")
    op = replace(runner.ops(ops.Embed)[0], first_token=3, scale=2.5)
    runner.set_step(5)
    runner.upload(runner.plan.sampler.sampled, np.int32([0, 7]))
    runner.upload(runner.plan.metadata["tokens"], np.int32([2, 3, 11, 12, ~1]))
    assert_close(runner.run(op), 2.5 * np.pad(matrix(op.table), ((3, 1), (0, 0)))[[2, 3, 11, 12, 7]], "float16")


def test_angles_stay_exact_at_far_positions(load):
    runner = OpRunner(load(TINY.but(head_dim=6)))
    (op,), positions = runner.ops(ops.RopeTable), np.int32([0, 1, 131071, 9_999_999])
    runner.set_step(4)
    runner.upload(runner.plan.metadata["positions"], positions)
    angles = np.outer(positions, op.rope.frequencies)
    assert np.allclose(
        runner.run(op), np.hstack([np.cos(angles), np.sin(angles)]), atol=2e-6 if ON_GPU else 5e-7, rtol=0
    )
