"""The native ops, one at a time, on ragged shapes, against NumPy in float64.

Every buffer has exactly its size, so that AddressSanitizer sees a read or a write past its end.
"""

import ctypes
import itertools
from array import array
from contextlib import closing

import ml_dtypes  # noqa: F401 - gives NumPy its bfloat16
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine.backends.cpu.abi import OUTCOME, STORAGE, structs
from engine.backends.cpu.machine import ALIGNMENT, Machine
from tests.regression.specs import seeded

quick = settings(seeded, max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = ("wint8", "wint6", "wint4")
# Root-mean-square error over root-mean-square value: of a stored weight, and of an input as it is multiplied.
WEIGHT_ERROR = {"float32": 0, "float16": 2**-11, "bfloat16": 2**-8, "wint8": 0.007, "wint6": 0.027, "wint4": 0.09}
INPUT_ERROR = {"float32": 2e-6, "float16": 2e-6, "bfloat16": 2**-8, "wint8": 0.01, "wint6": 0.01, "wint4": 0.01}

NUMPY_NAMES = {"fp8": "float8_e4m3fn"}

libc = ctypes.CDLL(None)


class Bench(Machine):
    """A machine that the test gives ops to directly."""

    def __init__(self, threads=2):
        super().__init__(threads)
        self.blocks, self.ops = [], 0

    def pack(self, storage, *halves, mean=None):
        rows, columns = halves[0].shape
        packed, block = structs.Packed(None, STORAGE[storage], rows, columns, len(halves) == 2), ctypes.c_void_p()
        size = ctypes.c_size_t(self.library.engine_packed_bytes(packed))
        assert libc.posix_memalign(ctypes.byref(block), ctypes.c_size_t(ALIGNMENT), size) == 0
        self.blocks.append(block)
        packed.data, packed.mean = block.value, address(mean)
        for is_up, half in enumerate(halves):
            source = structs.Rows(address(half), None, STORAGE[half.dtype.name], 0, rows, is_up)
            self.library.engine_pack(self.handle, packed, source)
        return packed

    def add(self, op):
        getattr(self.library, f"engine_add_{type(op).__name__.lower()}")(self.handle, op)
        self.ops += 1

    def run(self, chunks=(), sample_requests=()):
        native = (
            (structs.Chunk * len(chunks))(*chunks),
            (structs.SampleRequest * len(sample_requests))(*sample_requests),
        )
        outcome = self.library.engine_step(
            self.handle, structs.Step(*native, None, len(chunks), len(sample_requests), 0, self.ops)
        )
        return outcome, [request.token for request in native[1]]

    def step(self, *spans, pages=(None,)):
        """Each span is one sequence's start and stop. Token ids are the positions."""
        tokens = np.arange(max(stop for _, stop in spans), dtype=np.int32)
        chunks = [(address(tokens), address(own), *span, 0) for span, own in zip(spans, pages, strict=True)]
        assert self.run(chunks)[0] == OUTCOME["done"]

    def close(self):
        super().close()
        for block in self.blocks:
            libc.free(block)


def address(values):
    return None if values is None else values.ctypes.data


def normal(random, *shape):
    return random.standard_normal(shape).astype(np.float32)


def rms(values, axis=None):
    return np.sqrt(np.mean(np.square(values, dtype=np.float64), axis=axis, keepdims=axis is not None))


def as_stored(storage, weights):
    """Packed, and read back by the embedding lookup."""
    out = np.full(weights.shape, np.nan, np.float32)
    with closing(Bench()) as bench:
        bench.add(structs.Embed(address(out), bench.pack(storage, weights), 0, 1))
        bench.step((0, len(weights)))
    return out


def linear(storage, x, halves, gain=None, bias=None, residual=None, eps=0, threads=2):
    out = np.full((len(x), len(halves[0])), np.nan, np.float32)
    with closing(Bench(threads)) as bench:
        bench.add(structs.Linear(*map(address, (out, x, gain, bias, residual)), bench.pack(storage, *halves), eps, 0))
        bench.step((0, len(x)))
    return out


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("storage", WEIGHT_ERROR)
def test_packing_keeps_each_weight_to_its_formats_precision(kernels, storage, source):
    weights = normal(np.random.default_rng(0), 77, 203).astype(source)
    stored, exact = as_stored(storage, weights), weights.astype(np.float32)
    if storage in FLOATS:
        assert np.array_equal(stored, exact.astype(storage).astype(np.float32))
    assert rms(stored - exact) <= WEIGHT_ERROR[storage] * rms(exact)


@pytest.mark.parametrize("storage", ["float16", "bfloat16"])
def test_every_finite_sixteen_bit_value_survives_packing(kernels, storage):
    values = np.arange(2**16, dtype=np.uint16).view(storage).astype(np.float32).reshape(256, 256)
    values[~np.isfinite(values)] = 0
    assert np.array_equal(as_stored(storage, values.astype(storage)), values)


@pytest.mark.parametrize("storage", WEIGHT_ERROR)
@quick
@given(
    tokens=st.integers(1, 40),
    rows=st.integers(1, 70),
    columns=st.integers(1, 150),
    extras=st.sets(st.sampled_from(["gated", "norm", "bias", "residual"])),
)
def test_linear(kernels, storage, tokens, rows, columns, extras):
    random = np.random.default_rng([tokens, rows, columns])
    halves = [normal(random, rows, columns) / np.float32(columns**0.5) for _ in range(1 + ("gated" in extras))]
    x = normal(random, tokens, columns)
    gain = normal(random, columns) if "norm" in extras else None
    bias = normal(random, len(halves), rows) if "bias" in extras else None
    residual = normal(random, tokens, rows) if "residual" in extras else None
    found = linear(storage, x, halves, gain, bias, residual, eps=0 if gain is None else 0.1)

    inputs = x.astype(np.float64) if gain is None else x / np.sqrt(rms(x, 1) ** 2 + 0.1) * gain
    products = np.stack([inputs @ as_stored(storage, half).T for half in halves])
    products += 0 if bias is None else bias[:, None]
    expected = products[0] / (1 + np.exp(-products[0])) * products[1] if halves[1:] else products[0]
    expected += 0 if residual is None else residual
    scale = (1 + rms(inputs)) * (1 + (np.abs(products).sum(axis=0) if halves[1:] else 0))
    assert np.abs((found - expected) / scale).max() < 4 * INPUT_ERROR[storage]


@pytest.mark.parametrize("storage", WEIGHT_ERROR)
@pytest.mark.parametrize("gated", [False, True])
def test_a_token_alone_gets_the_bits_that_it_gets_in_a_crowd(kernels, storage, gated):
    """Wide enough for one token's several streams, and for a crowd's several bands, whose blocks are opened."""
    random = np.random.default_rng(1)
    halves, x = [normal(random, 1131, 700) / 30 for _ in range(1 + gated)], normal(random, 401, 700)
    crowd = linear(storage, x, halves)
    for tokens, threads in (slice(0, 1), 1), (slice(400, 401), 2), (slice(7, 24), 2):
        assert np.array_equal(linear(storage, x[tokens].copy(), halves, threads=threads), crowd[tokens])


@pytest.mark.parametrize("storage", INTEGERS)
def test_integer_sums_do_not_overflow_when_every_level_is_extreme(kernels, storage):
    """The Hadamard transform turns one value among zeros into a group that is all at its peak."""
    spikes = np.concatenate([np.eye(64, dtype=np.float32), -np.eye(64, dtype=np.float32), np.zeros((1, 64), "f")])
    stored = as_stored(storage, spikes)
    assert rms(stored - spikes) <= WEIGHT_ERROR[storage] * rms(spikes) and not stored[-1].any()
    assert np.allclose(linear(storage, spikes, [spikes]), spikes @ stored.T, atol=2e-3)


@pytest.mark.parametrize("size", [1, 3e-6], ids=["normal scales", "subnormal scales"])
@pytest.mark.parametrize("storage", INTEGERS)
def test_integer_sums_do_not_overflow_when_inputs_are_parallel_to_weights(kernels, storage, size):
    """After the transform, these rows have anything from one large value to many, in pairs and apart."""
    random = np.random.default_rng(3)
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)], np.float32)
    kept = random.random((400, 64)) < random.random((400, 1)) ** 2
    kept[::2, 1::2], kept[:, :2] = kept[::2, ::2], True
    levels = np.where(random.random((400, 1)) < 0.5, normal(random, 400, 64), 1) * kept
    rows = (levels @ hadamard / 64).astype(np.float32)
    x, stored = np.concatenate([rows, -rows]), as_stored(storage, rows * np.float32(size))
    error = linear(storage, x, [rows * np.float32(size)]) - x @ stored.T
    assert (np.abs(error) <= 2 * INPUT_ERROR[storage] * 64 * rms(x, 1) * rms(stored, 1).T).all()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("storage", INTEGERS)
def test_a_row_that_all_rows_share_costs_no_precision(kernels, storage, gated):
    random = np.random.default_rng(4)
    own, mean, x = normal(random, 45, 99) / 10, normal(random, 99), normal(random, 7, 99)
    out, stored = np.empty((7, 45), np.float32), np.empty((45, 99), np.float32)
    with closing(Bench()) as bench:
        bench.library.engine_unpack(bench.pack(storage, own + mean, mean=mean), address(stored))
        bench.add(
            structs.Linear(address(out), address(x), matrix=bench.pack(storage, *[own + mean] * (1 + gated), mean=mean))
        )
        bench.step((0, 7))
    assert rms(stored - mean - own) <= WEIGHT_ERROR[storage] * rms(own)
    product = x.astype(np.float64) @ stored.T
    expected = product**2 / (1 + np.exp(-product)) if gated else product
    assert np.abs((out - expected) / (1 + gated * 2 * np.abs(product))).max() < 4 * INPUT_ERROR[storage]


def rotated(x, rope_table, interleaved):
    """x is [positions, heads, head_dim]."""
    pairs, x = rope_table.shape[1], x.copy()
    first, second = (np.s_[0 : 2 * pairs : 2], np.s_[1 : 2 * pairs : 2])
    if not interleaved:
        first, second = np.s_[:pairs], np.s_[pairs : 2 * pairs]
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * rope_table)[:, None]
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def attention(qkv, groups, gains, frequencies, interleaved, window):
    q, k, v = np.split(qkv.astype(np.float64), [sum(groups), sum(groups) + len(groups)], axis=1)
    if gains is not None:
        q, k = (x / np.sqrt(rms(x, 2) ** 2 + 0.1) * gain for x, gain in zip((q, k), gains, strict=True))
    positions = np.arange(len(qkv))
    q, k = (rotated(x, np.outer(positions, frequencies), interleaved) for x in (q, k))
    age = positions[:, None] - positions
    scores = np.einsum("qhd,khd->hqk", q, k.repeat(groups, axis=1)) / q.shape[2] ** 0.5
    weights = np.exp(scores) * ((age >= 0) & (age < window))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), v.repeat(groups, axis=1))


@pytest.mark.parametrize(
    ("storage", "may_round", "tolerance"),
    [
        *[("float32", False, 2e-5), ("float16", False, 5e-3), ("bfloat16", False, 4e-2), ("fp8", False, 0.6)],
        *[("float32", True, 2e-5), ("float16", True, 2e-2)],
    ],
)
@quick
@given(
    groups=st.lists(st.integers(1, 7), min_size=1, max_size=3),
    dim=st.sampled_from([2, 6, 16, 40, 64, 72, 128]),
    block_size=st.sampled_from([1, 3, 8, 16, 32]),
    window=st.sampled_from([1, 5, 23, 2**31 - 1]),
    steps=st.lists(st.tuples(*[st.sampled_from([1, 1, 2, 13, 37])] * 2), min_size=1, max_size=4),
    extras=st.sets(st.sampled_from(["interleaved", "norm", "partial", "gated"])),
)
def test_attention(kernels, storage, may_round, tolerance, groups, dim, block_size, window, steps, extras):
    """Two sequences, in shuffled pages of a cache that starts as NaN. KV heads may serve unequal groups."""
    random, heads, lengths = np.random.default_rng([dim, *groups]), sum(groups), np.sum(steps, axis=0)
    frequencies = random.uniform(0, 1, -(-dim // 4) if "partial" in extras else dim // 2)
    gains = 1 + normal(random, 2, dim) / 4 if "norm" in extras else None
    sequences = [normal(random, length, heads + 2 * len(groups), dim) for length in lengths]
    expected = [attention(qkv, groups, gains, frequencies, "interleaved" in extras, window) for qkv in sequences]
    if "gated" in extras:
        gates = [normal(random, length, heads, dim) for length in lengths]
        sequences = [np.hstack(pair) for pair in zip(sequences, gates, strict=True)]
        expected = [out / (1 + np.exp(-gate)) for out, gate in zip(expected, gates, strict=True)]

    counts = -(-lengths // block_size)
    pages = [own.copy() for own in np.split(random.permutation(sum(counts)).astype(np.int32), counts[:1])]
    cache = np.full((sum(counts), block_size, 2 * len(groups) * dim), np.nan, NUMPY_NAMES.get(storage, storage))
    starts, done = np.cumsum([0, *groups], dtype=np.int32), np.zeros(2, int)
    for sizes in steps:
        spans = list(zip(done, done := done + sizes, strict=True))
        qkv, wanted = (np.concatenate([x[i][slice(*spans[i])] for i in (0, 1)]) for x in (sequences, expected))
        rope_table, out = np.empty((len(qkv), 2, len(frequencies)), np.float32), np.empty(wanted.shape, np.float32)
        pointers = map(address, (out, qkv, rope_table, *((None, None) if gains is None else gains), starts, cache))
        shape = block_size, len(groups), dim, len(frequencies), "interleaved" in extras, window
        with closing(Bench()) as bench:
            bench.add(structs.RopeTable(address(rope_table), address(frequencies), len(frequencies), 1))
            bench.add(
                structs.Attention(*pointers, STORAGE[storage], *shape, 0.1, "gated" in extras, may_round, dim**-0.5)
            )
            bench.step(*spans, pages=pages)
        assert np.abs(out - wanted).max() < tolerance


@pytest.mark.parametrize(("storage", "tolerance"), [("float32", 2e-5), ("float16", 2e-2)])
@pytest.mark.parametrize(("block_size", "window"), [(16, 2**31 - 1), (3, 260), (512, 4), (1, 7)])
def test_a_long_sequence_gets_the_same_bits_whole_as_in_steps_that_threads_share(
    kernels, block_size, window, storage, tolerance
):
    """Short steps cross the borders of sections, and of the window. The whole lies in pages of another size."""
    random, length, groups, dim = np.random.default_rng(5), 530, [3, 2], 24
    qkv, starts = normal(random, length, 9, dim), np.array([0, 3, 5], np.int32)

    def attend(threads, size, *stops):
        pages = random.permutation(-(-length // size)).astype(np.int32)
        cache = np.full((len(pages), size, 4 * dim), np.nan, storage)
        out = np.empty((length, 5, dim), np.float32)
        for start, stop in itertools.pairwise([0, *stops]):
            pointers = map(address, (out[start:], qkv[start:], None, None, None, starts, cache))
            with closing(Bench(threads)) as bench:
                bench.add(
                    structs.Attention(
                        *pointers, STORAGE[storage], size, 2, dim, 0, False, window, may_round=True, scale=dim**-0.5
                    )
                )
                bench.step((start, stop), pages=[pages])
        return out

    whole = attend(1, 32, length)
    assert np.abs(whole - attention(qkv, groups, None, [], False, window)).max() < tolerance
    for threads in 1, 2:
        assert np.array_equal(attend(threads, block_size, 250, 259, 260, 510, 511, 512, 513, 520, length), whole)


@pytest.mark.parametrize("logits", [[np.nan] * 5, [-np.inf] * 5, [0, np.inf, np.nan], [np.nan, 1, 2], [3e38, -3e38]])
@pytest.mark.parametrize("temperature", [0, 1e-5, 1])
def test_logits_that_are_not_finite_still_give_a_token_of_the_vocabulary(kernels, logits, temperature):
    logits, tokens = np.array(logits, np.float32), array("i", [0])
    request = structs.SampleRequest(
        tokens.buffer_info()[0], length=1, top_k=2, top_p=0.5, repetition_penalty=2, token=-1
    )
    request.temperature, request.uniform = temperature, 0.5
    with closing(Bench()) as bench:
        bench.add(structs.Sample(address(logits), len(logits)))
        _, (token,) = bench.run(sample_requests=[request])
    assert 0 <= token < len(logits)


def test_more_threads_than_cores_finish_every_task_of_thousands_of_jobs(kernels):
    random = np.random.default_rng(2)
    weights, x = normal(random, 200, 8), normal(random, 9, 8)
    expected, out = linear("float32", x, [weights], threads=1), np.empty((9, 200), np.float32)
    with closing(Bench(7)) as bench:
        bench.add(structs.Linear(address(out), address(x), matrix=bench.pack("float32", weights)))
        for _ in range(1000):
            out.fill(np.nan)
            bench.step((0, 9))
            assert np.array_equal(out, expected)
