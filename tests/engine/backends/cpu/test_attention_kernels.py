"""Tests the attention kernels on ragged shapes, against NumPy in float64."""

import itertools
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.backends.cpu.abi import STORAGE, structs
from engine.backends.cpu.pages import Int16Cache
from tests.engine.backends.cpu.harness import (
    NO_WINDOW,
    NUMPY_NAMES,
    OpRunner,
    address,
    normal,
    quick,
    reference_rope,
    rms,
)


def empty_cache(storage, num_pages, block_size, kv_heads, dim):
    """Returns a cache in which every element, or every scale, is NaN."""
    if storage != "int16":
        return np.full((num_pages, block_size, 2 * kv_heads * dim), np.nan, NUMPY_NAMES.get(storage, storage))
    return np.full(int16_cache_bytes_or_skip(dim, num_pages, block_size, kv_heads) // 2, 0x7FFF, np.int16)


def int16_cache_bytes_or_skip(dim, num_pages=1, block_size=16, kv_heads=1):
    shape = structs.Attention(block_size=block_size, kv_heads=kv_heads, head_dim=dim)
    with closing(OpRunner(1)) as runner:
        num_bytes = runner.library.engine_int16_cache_bytes(shape, num_pages)
    if not num_bytes:
        pytest.skip("this build has no int16 attention")
    return num_bytes


class OneSequence:
    """A cache with shuffled pages for one sequence. `groups` is the number of query heads of each KV head."""

    def __init__(self, storage, qkv, groups, block_size=16, window=NO_WINDOW, allows_int8=False):
        length, _, dim = qkv.shape
        self.qkv = qkv
        self.pages = np.random.default_rng(0).permutation(-(-length // block_size)).astype(np.int32)
        self.cache = empty_cache(storage, len(self.pages), block_size, len(groups), dim)
        self.group_starts = np.cumsum([0, *groups], dtype=np.int32)
        self.out = np.full((length, sum(groups), dim), np.nan, np.float32)
        self.op = structs.Attention(
            group_starts=address(self.group_starts),
            cache=address(self.cache),
            storage=STORAGE[storage],
            block_size=block_size,
            kv_heads=len(groups),
            head_dim=dim,
            window=window,
            scale=dim**-0.5,
            allows_int8=allows_int8,
        )

    def attend(self, *boundaries, threads=2):
        """Runs a step for each two consecutive boundaries, and returns the outputs of all positions."""
        for start, stop in itertools.pairwise(boundaries):
            self.op.out, self.op.qkv = address(self.out[start:]), address(self.qkv[start:])
            with closing(OpRunner(threads)) as runner:
                runner.add_op(self.op)
                runner.step((start, stop), pages=[self.pages])
        return self.out


def reference_attention(qkv, groups, gains, frequencies, interleaved, window):
    q, k, v = np.split(qkv.astype(np.float64), [sum(groups), sum(groups) + len(groups)], axis=1)
    if gains is not None:
        q, k = (x / np.sqrt(rms(x, 2) ** 2 + 0.1) * gain for x, gain in zip((q, k), gains, strict=True))
    positions = np.arange(len(qkv))
    q, k = (reference_rope(x, np.outer(positions, frequencies), interleaved) for x in (q, k))
    age = positions[:, None] - positions
    scores = np.einsum("qhd,khd->hqk", q, k.repeat(groups, axis=1)) / q.shape[2] ** 0.5
    weights = np.exp(scores) * ((age >= 0) & (age < window))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), v.repeat(groups, axis=1))


@pytest.mark.parametrize(
    ("storage", "tolerance"), [("float32", 2e-5), ("float16", 5e-3), ("int16", 5e-3), ("bfloat16", 4e-2), ("fp8", 0.6)]
)
@quick
@given(
    groups=st.lists(st.integers(1, 7), min_size=1, max_size=3),
    dim=st.sampled_from([2, 6, 16, 40, 64, 72, 128]),
    block_size=st.sampled_from([1, 3, 8, 16, 32]),
    window=st.sampled_from([1, 5, 23, NO_WINDOW]),
    steps=st.lists(st.tuples(*[st.sampled_from([1, 1, 2, 13, 37])] * 2), min_size=1, max_size=4),
    extras=st.sets(st.sampled_from(["interleaved", "norm", "partial", "gated"])),
)
def test_attention_matches_numpy(kernels, storage, tolerance, groups, dim, block_size, window, steps, extras):
    """Two sequences use shuffled pages of a cache that starts as NaN. `groups` is each KV head's query heads."""
    if storage == "int16":
        dim += -dim % 16
    random = np.random.default_rng([dim, *groups])
    heads = sum(groups)
    lengths = np.sum(steps, axis=0)
    frequencies = random.uniform(0, 1, -(-dim // 4) if "partial" in extras else dim // 2)
    gains = 1 + normal(random, 2, dim) / 4 if "norm" in extras else None
    sequences = [normal(random, length, heads + 2 * len(groups), dim) for length in lengths]
    expected = [
        reference_attention(qkv, groups, gains, frequencies, "interleaved" in extras, window) for qkv in sequences
    ]
    if "gated" in extras:
        gates = [normal(random, length, heads, dim) for length in lengths]
        sequences = [np.hstack(pair) for pair in zip(sequences, gates, strict=True)]
        expected = [out / (1 + np.exp(-gate)) for out, gate in zip(expected, gates, strict=True)]

    page_counts = -(-lengths // block_size)
    shuffled_pages = random.permutation(sum(page_counts)).astype(np.int32)
    page_tables = [table.copy() for table in np.split(shuffled_pages, page_counts[:1])]
    cache = empty_cache(storage, sum(page_counts), block_size, len(groups), dim)
    group_starts = np.cumsum([0, *groups], dtype=np.int32)
    q_gain, k_gain = (None, None) if gains is None else gains
    num_computed = np.zeros(2, int)
    for sizes in steps:
        ranges = list(zip(num_computed, num_computed + sizes, strict=True))
        num_computed = num_computed + sizes
        qkv = np.concatenate([rows[start:stop] for rows, (start, stop) in zip(sequences, ranges, strict=True)])
        wanted = np.concatenate([rows[start:stop] for rows, (start, stop) in zip(expected, ranges, strict=True)])
        rope_table = np.empty((len(qkv), 2, len(frequencies)), np.float32)
        out = np.empty(wanted.shape, np.float32)
        op = structs.Attention(
            *map(address, (out, qkv, rope_table, q_gain, k_gain, group_starts, cache)),
            storage=STORAGE[storage],
            block_size=block_size,
            kv_heads=len(groups),
            head_dim=dim,
            rope_pairs=len(frequencies),
            interleaved="interleaved" in extras,
            window=window,
            norm_eps=0.1,
            gated="gated" in extras,
            scale=dim**-0.5,
        )
        with closing(OpRunner()) as runner:
            runner.add_op(structs.RopeTable(address(rope_table), address(frequencies), len(frequencies), 1))
            runner.add_op(op)
            runner.step(*ranges, pages=page_tables)
        assert np.abs(out - wanted).max() < tolerance


@pytest.mark.parametrize(
    ("storage", "dim", "tolerance"), [("float32", 24, 2e-5), ("float16", 24, 5e-3), ("int16", 32, 5e-3)]
)
@pytest.mark.parametrize(("block_size", "window"), [(16, NO_WINDOW), (3, 260), (512, 4), (1, 7)])
def test_long_attention_is_invariant_to_chunking_page_size_and_threads(
    kernels, block_size, window, storage, dim, tolerance
):
    """The short chunks cross the boundaries of KV splits and of the window. With 16 threads, most splits are tasks."""
    length, groups = 530, [3, 2]
    qkv = normal(np.random.default_rng(5), length, 9, dim)
    whole = OneSequence(storage, qkv, groups, 32, window).attend(0, length, threads=1)
    assert np.abs(whole - reference_attention(qkv, groups, None, [], False, window)).max() < tolerance
    for threads in 1, 2, 16:
        sequence = OneSequence(storage, qkv, groups, block_size, window)
        assert np.array_equal(
            sequence.attend(0, 250, 259, 260, 300, 510, 511, 512, 513, length, threads=threads), whole
        )


@pytest.mark.parametrize("storage", ["float16", "int16"])
def test_a_long_decode_beside_a_prefill_gives_its_result_alone(kernels, storage):
    """The decode is divided into a task for each split, and the prefill's blocks are not."""
    random = np.random.default_rng(0)
    qkv = normal(random, 1100, 4, 16)
    expected = OneSequence(storage, qkv, [2]).attend(0, 1100)
    both = OneSequence(storage, np.concatenate([qkv, qkv]), [2])
    both.attend(0, 1099)
    rows, out = np.concatenate([qkv[1099:], qkv[:60]]), np.empty((61, 2, 16), np.float32)
    both.op.qkv, both.op.out = address(rows), address(out)
    with closing(OpRunner(4)) as runner:
        runner.add_op(both.op)
        runner.step((1099, 1100), (0, 60), pages=[both.pages, both.pages[100:]])
    assert np.array_equal(out, np.concatenate([expected[1099:], expected[:60]]))


@pytest.mark.parametrize("dim", [16, 256])
@pytest.mark.parametrize("size", [2 - 2**-10, 65504, 2**-24, 0])
def test_int16_sums_do_not_overflow_when_every_code_is_extreme(kernels, dim, size):
    """All scores are equal but for every other key's sign, so the output is the one value that all positions have."""
    qkv = np.full((300, 3, dim), size, np.float32)
    qkv[:, 0] = 1
    qkv[1::2, 1] *= -1
    qkv[1::2, 2] *= 1 if size < 1 else -1  # a position with a negative score has no weight, unless the sum overflows
    out = OneSequence("int16", qkv, [1]).attend(0, 300)
    np.testing.assert_allclose(out, size, rtol=2e-3)


def test_int16_attention_is_about_as_precise_as_float16_with_outliers_and_an_attention_sink(kernels):
    """Trained models have a few very large key channels, and a first token with a large weight and a small value."""
    random = np.random.default_rng(0)
    qkv = normal(random, 400, 3, 64)
    qkv[:, 1, :2] += 100
    qkv[:, 0, 2] += 8
    qkv[0, 1, 2] += 6
    qkv[0, 2] /= 100
    expected = reference_attention(qkv, [1], None, [], False, NO_WINDOW)
    errors = {
        storage: rms(OneSequence(storage, qkv, [1]).attend(0, 400) - expected)
        for storage in ("int16", "float16", "bfloat16")
    }
    assert errors["int16"] < min(1.5 * errors["float16"], errors["bfloat16"] / 4)


def test_key_outliers_that_the_queries_ignore_cost_int16_attention_about_three_times_the_error_of_bfloat16(kernels):
    """The outliers coarsen the other channels, which decide the scores."""
    qkv = normal(np.random.default_rng(0), 400, 3, 64)
    qkv[:, 1, :2] += 400
    qkv[:, 0, :2] /= 64
    expected = reference_attention(qkv, [1], None, [], False, NO_WINDOW)
    errors = {
        storage: rms(OneSequence(storage, qkv, [1]).attend(0, 400) - expected)
        for storage in ("int16", "float16", "bfloat16")
    }
    assert errors["int16"] < min(24 * errors["float16"], 3.2 * errors["bfloat16"])


@pytest.mark.parametrize("block_size", [16, 5])
def test_an_int16_cache_moves_to_another_as_float16_without_loss(kernels, block_size):
    random = np.random.default_rng(0)
    qkv = normal(random, 50, 6, 32) * 10 ** random.uniform(-7, 2, (50, 6, 1)).astype(np.float32)
    source, target = (OneSequence("int16", qkv, [1, 1], block_size) for _ in range(2))
    expected = source.attend(0, 50)
    with closing(OpRunner(1)) as runner:
        source_cache, target_cache = (Int16Cache(runner, side.op, len(side.pages)) for side in (source, target))
        rows = source_cache.read(source.pages, 40)
        target_cache.write(target.pages, rows)
        assert np.array_equal(target_cache.read(target.pages, 40), rows)
        with pytest.raises(IndexError, match="do not hold"):
            target_cache.write([len(target.pages)], rows[:1])
    assert np.array_equal(target.attend(40, 50)[40:], expected[40:])

    heads = qkv[:40, [2, 4, 3, 5]]  # each KV head's key, and then its value
    errors = np.abs(rows.view(np.float16).reshape(heads.shape) - heads)
    assert np.all(errors <= np.abs(heads) * 2**-11 + np.abs(heads).max(axis=2, keepdims=True) * 2**-14 + 2**-24)
