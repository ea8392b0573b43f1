"""The cache write and attention, on ragged steps over scattered pages, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from engine.backends.triton.device import GpuInfo
from engine.backends.triton.split_kv import MIN_SPLIT_POSITIONS, ChunkArrays, Tiling, Tilings
from engine.config import FULL_ATTENTION, StepBudget
from engine.program import ops
from tests.engine.nvidia.op_runner import (
    MINIMAL_SIZES,
    NUMPY_TYPES,
    TINY,
    OpRunner,
    assert_close,
    chunk,
    rms_norm,
    rounded,
)
from tests.regression.checkpoints import AFMOE, DEEPSEEK, GLM
from tests.regression.mla_shape import reference

FULL = pytest.mark.full
LONG = {"max_position_embeddings": 2048}
DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
A100, H100 = GpuInfo(80, 8, 163 << 10), GpuInfo(90, 8, 227 << 10)
MIXED = [
    (0, 1),
    (530, 532),
    (61, 70),
    (3, 4),
]  # a first token, drafts after a context that is split, a prompt, a decode
CHUNKED = [(0, 150), (1000, 1009), (127, 128), (128, 131)]


@pytest.fixture(autouse=True)
def unscaled_weights(monkeypatch):
    """These tests give the kernels their inputs directly, and compare with the checkpoint's own norm gains."""
    monkeypatch.setattr("engine.worker.model_runner.WeightsScaledForFp8Cache", lambda weights, program: weights)


def heads(case, **settings):
    dense = {"first_k_dense_replace": 1, "num_dense_layers": 1}
    return replace(case, sparse=()).but(**MINIMAL_SIZES | LONG | dense | settings)


def apply_rope(x, rope_table, interleaved):
    cos, sin = np.split(rope_table[:, None], 2, axis=2)
    pairs, out = cos.shape[2], x.copy()
    first, second = (
        (np.s_[0 : 2 * pairs : 2], np.s_[1 : 2 * pairs : 2])
        if interleaved
        else (np.s_[:pairs], np.s_[pairs : 2 * pairs])
    )
    out[..., first], out[..., second] = (
        x[..., first] * cos - x[..., second] * sin,
        x[..., second] * cos + x[..., first] * sin,
    )
    return out


def mix(queries, keys, values, start, window):
    """[tokens, heads, dim], and [positions, heads, dim]."""
    age = np.arange(start, len(keys))[:, None] - np.arange(len(keys))
    scores = np.where((age >= 0) & (age < (window or len(keys))), np.einsum("qhd,khd->hqk", queries, keys), -np.inf)
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), values).reshape(len(queries), -1)


def begin(runner, spans, history, first_page=0):
    """Gives each chunk shuffled pages that hold `history(tokens)`. Returns each with the slice of its rows."""
    size, chunks, row = runner.backend._config.layout.block_size, {}, 0
    pages = iter(first_page + runner.rng.permutation(sum(-(-stop // size) for _, stop in spans)))
    for start, stop in spans:
        own = chunk(start, stop, [next(pages) for _ in range(0, stop, size)])
        runner.backend.write_kv(own.pages[FULL_ATTENTION], [history(start).view(np.uint8)])
        chunks[start, stop] = own, slice(row, row := row + stop - start)
    runner.set_step([own for own, _ in chunks.values()])
    return chunks.values()


def check_heads(runner, case, spans, kv_dtype, first_page=0):
    (op,), tensors, stored = runner.ops(ops.Attention), case.tensors(), NUMPY_TYPES.get(kv_dtype, kv_dtype)
    count, kv_heads, dim = len(op.kv_map), op.kv_map[-1] + 1, op.spec.head_dim
    chunks = begin(
        runner,
        spans,
        lambda tokens: runner.rng.standard_normal((tokens, 2 * kv_heads * dim)).astype(stored),
        first_page,
    )
    fused = runner.feed(op.qkv).reshape(runner.rows, -1, dim)
    q, k, v, gate = np.split(fused, np.cumsum([count, kv_heads, kv_heads]), axis=1)
    if op.qk_norm:
        q, k = (rms_norm(x, tensors[norm.gain.name], norm.eps) for x, norm in zip((q, k), op.qk_norm, strict=True))
    if op.rope_table:
        rope_table = runner.feed(op.rope_table)
        q, k = apply_rope(q, rope_table, op.interleaved), apply_rope(k, rope_table, op.interleaved)
    found = runner.run(op)
    for own, rows in chunks:
        cached = (
            runner.backend.read_kv(own.pages[FULL_ATTENTION], own.stop)[0]
            .view(stored)
            .astype(float)
            .reshape(own.stop, kv_heads, 2, dim)
        )
        written = rounded(np.stack([k[rows], v[rows]], axis=2), kv_dtype)
        assert np.isclose(cached[own.start :], written, rtol=1e-5, atol=1e-6).mean() > 0.99  # a tie may fall either way
        keys, values = cached[:, op.kv_map].transpose(2, 0, 1, 3)
        expected = mix(q[rows] * dim**-0.5, keys, values, own.start, op.spec.window)
        expected /= 1 + np.exp(-gate[rows].reshape(expected.shape)) if op.spec.gated else 1
        assert_close(found[rows], expected, runner.dtype)


GQA = heads(TINY, num_attention_heads=6, num_key_value_heads=2, head_dim=20)
GATED = heads(AFMOE, num_attention_heads=3, num_key_value_heads=1, head_dim=18, sliding_window=300)
HEADS = {
    "gqa": (GQA, "float32", "float32", A100, 5),
    "gated-window-fp8": (GATED, "float16", "fp8", A100, 16),
    "partial-rope-bf16": (heads(GLM, use_qk_norm=True, head_dim=32), "bfloat16", "bfloat16", H100, 64),
    "interleaved-fp8-sm90": (heads(replace(GQA, family="ernie4_5"), head_dim=8), "bfloat16", "fp8", H100, 1),
    "no-rope": (GATED.but(layer_types=["full_attention"]), "bfloat16", "float16", A100, 16),
    "short-window": (GATED.but(sliding_window=3), "float32", "float16", H100, 7),
    "many-heads-to-one": (heads(TINY, num_attention_heads=71, head_dim=4), "float16", "float16", A100, 16),
}


def each_with_both_spans(names):
    """All but the first two, with MIXED, belong to the full set."""
    cases = [
        pytest.param(name, spans, marks=[FULL] * (index > 1 or spans is CHUNKED), id=f"{name}-{len(str(spans))}")
        for index, name in enumerate(names)
        for spans in (MIXED, CHUNKED)
    ]
    return pytest.mark.parametrize(("name", "spans"), cases)


@each_with_both_spans(HEADS)
def test_attention_over_kv_heads(load, name, spans):
    case, dtype, kv_dtype, gpu_info, size = HEADS[name]
    gpu_info = gpu_info if spans is MIXED else replace(gpu_info, num_sms=48)  # so that a prompt's context is split too
    sizes = {
        "block_size": size,
        "num_gpu_blocks_override": 2048 // size,
        "max_num_batched_tokens": 16 if spans is MIXED else 176,
    }
    runner = OpRunner(load(case, dtype=dtype, kv_cache_dtype=kv_dtype, gpu_info=gpu_info, **DRAFTS, **sizes))
    check_heads(runner, case, spans, kv_dtype)
    assert runner.download(runner.plan.metadata["merge_items"])[0] > 1, "no context was split"


def test_a_rank_whose_kv_heads_serve_unequal_numbers_of_query_heads(load, monkeypatch):
    monkeypatch.setattr("engine.config.ShardPlan.kv_map", lambda *_: (0, 1, 1, 1, 1, 1))
    check_heads(OpRunner(load(GQA)), GQA, [(0, 5), (20, 21)], "float32")


def test_pages_past_two_to_the_31_elements(load):
    """The pool is never touched but for its last pages, so on a host it costs nothing."""
    pages = 2**31 // (16 * 80) + 8
    runner = OpRunner(load(GQA, dtype="float16", kv_cache_dtype="fp8", num_gpu_blocks_override=pages))
    check_heads(runner, GQA, [(17, 19)], "fp8", first_page=pages - 2)


@pytest.mark.parametrize("gpu_info", [A100, H100], ids=["by-bits", "by-instruction"])
def test_an_fp8_cache_rounds_and_saturates_as_numpy_does_and_gives_each_code_back(load, gpu_info):
    exact = np.arange(127, dtype=np.uint8).view(NUMPY_TYPES["fp8"]).astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate(
        [exact, -ties, np.nextafter(ties, 0), -np.nextafter(ties, 999), [1e-9, 464, 1e9, -np.inf, -448, 0, 3]]
    )
    runner = OpRunner(load(heads(TINY, num_attention_heads=1, head_dim=256), kv_cache_dtype="fp8", gpu_info=gpu_info))
    (op,), chunks = runner.ops(ops.Attention), [chunk(0, 1, [0]), chunk(0, 1, [1])]
    runner.set_step(chunks)
    runner.feed(op.rope_table)
    runner.feed(op.qkv, np.hstack([np.zeros((2, 512)), values.reshape(2, 256)]))
    assert np.array_equal(runner.run(op).ravel(), rounded(values.clip(-448, 448), "fp8"))


def latents(window, **settings):
    sizes = {
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "q_lora_rank": None,
        "qk_nope_head_dim": 3,
        "v_head_dim": 2,
    }
    windows = {"window_attn_skip_freq": [1], "sliding_window": window} if window else {}
    return heads(DEEPSEEK, **sizes | windows | settings)


LATENTS = {
    "plain": (latents(None), "bfloat16", "float16", A100),
    "packed": (latents(280, kv_lora_rank=384), "float32", "float32", A100),
    "packed-sm90": (
        latents(9, kv_lora_rank=512, qk_rope_head_dim=64, num_attention_heads=20, num_key_value_heads=20),
        "bfloat16",
        "fp8",
        H100,
    ),
    "fp8-halves": (latents(None, rope_interleave=False, kv_lora_rank=130), "float16", "fp8", H100),
}


@each_with_both_spans(LATENTS)
def test_attention_over_latent_rows(load, name, spans):
    case, dtype, kv_dtype, gpu_info = LATENTS[name]
    sizes = {"num_gpu_blocks_override": 128, "max_num_batched_tokens": 16 if spans is MIXED else 176}
    runner = OpRunner(load(case, dtype=dtype, kv_cache_dtype=kv_dtype, gpu_info=gpu_info, **DRAFTS, **sizes))
    (op,), stored = runner.ops(ops.MLAAttention), NUMPY_TYPES.get(kv_dtype, kv_dtype)
    dim, rope, window = op.spec.kv_lora_rank, op.spec.qk_rope_head_dim, op.spec.window

    def encode(latent, key):
        rows = reference.encode(latent, key) if window else np.hstack([latent, key]).astype(np.float32).astype(stored)
        return rows.view(np.uint8).reshape(
            len(rows), runner.plan.layers[0].slot_stride * runner.plan.caches[0].item_bytes
        )

    def decode(rows):
        return (
            np.hstack(reference.decode(rows.view(reference.row_type(dim, rope))[:, 0]))
            if window
            else rows.view(stored).astype(float)
        )

    sizes = 2.0 ** -(np.arange(dim) // 128)  # so that each group has a scale of its own
    chunks = begin(
        runner,
        spans,
        lambda n: encode(runner.rng.standard_normal((n + 1, dim)) * sizes, runner.rng.standard_normal((n + 1, rope)))[
            :n
        ],
    )
    rope_table, (latent, key) = runner.feed(op.rope_table), np.split(runner.feed(op.compressed_kv), [dim], axis=1)
    absorbed = runner.feed(op.absorbed, runner.rng.standard_normal((runner.rows, op.absorbed.width)) * 4 / dim**0.5)
    rope_queries = apply_rope(
        runner.feed(op.queries).reshape(runner.rows, op.heads, -1)[:, :, -rope:], rope_table, op.interleaved
    )
    queries = np.concatenate([absorbed.reshape(runner.rows, op.heads, dim), rope_queries], axis=2) * op.spec.scale
    written = decode(
        encode(
            rms_norm(latent, case.tensors()[op.norm.gain.name], op.norm.eps),
            apply_rope(key[:, None], rope_table, op.interleaved)[:, 0],
        )
    )
    found = runner.run(op)
    for own, rows in chunks:
        cached = decode(runner.backend.read_kv(own.pages[FULL_ATTENTION], own.stop)[0])
        assert np.isclose(cached[own.start :], written[rows], rtol=1e-5, atol=1e-6).mean() > 0.99
        keys = cached[:, None].repeat(op.heads, axis=1)
        assert_close(found[rows], mix(queries[rows], keys, keys[:, :, :dim], own.start, window), dtype)


def test_any_step_fits_the_grids_and_slots_of_its_bucket():
    noise = np.random.default_rng(0)
    for _ in range(400):
        seqs, drafts, thin, wide = (int(noise.integers(1, most)) for most in (9, 5, 5, 40))
        tilings = Tilings(
            Tiling(thin, int(noise.integers(1, 70))),
            Tiling(wide, int(noise.integers(1, 20))),
            StepBudget(seqs, 999, drafts),
        )
        for tiling, most, low, high in (
            (tilings.decode, tilings.max_decode_items, 1, drafts + 2),
            (tilings.prefill, tilings.max_prefill_items, drafts + 2, 99),
        ):
            tokens = noise.integers(low, high, noise.integers(1, seqs + 1))
            positions = (10 ** noise.uniform(0, 5, len(tokens))).astype(int)
            items, merges = tiling.schedule(ChunkArrays(tokens, np.cumsum(tokens) - tokens, positions, positions), 0)
            assert len(items) <= most(tokens.sum()) and len(merges) <= tiling.max_merge_items
            slots = [slot + part for parts, _, slot, _ in merges for part in range(parts)]
            assert len({*slots}) == len(slots) and max(slots, default=0) < tiling.max_partials
            assert sorted(row + token for count, row, *_ in items[items[:, 4] == 0] for token in range(count)) == [
                *range(tokens.sum())
            ]
            assert all(
                parts == 1 or (position + count) / parts >= MIN_SPLIT_POSITIONS
                for count, _, position, _, _, parts, *_ in items
            )
