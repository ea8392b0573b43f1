"""Tests the MLA kernel against NumPy in float64, with contexts long enough for several KV splits and threads."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.backends.cpu.abi import STORAGE, structs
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
from tests.regression.mla_shape import reference

NOPE_DIM = 3
SCALE = 0.2


@dataclass
class MLAProblem:
    """One sequence's random inputs. `latent` and `rope` are the sizes of the two parts of a cache row."""

    storage: str
    length: int
    heads: int
    latent: int
    rope: int
    window: int = NO_WINDOW
    interleaved: bool = True
    block_size: int = 16

    def __post_init__(self):
        random = np.random.default_rng([self.length, self.heads, self.latent])
        self.absorbed = normal(random, self.length, self.heads, self.latent)
        self.queries = normal(random, self.length, self.heads, NOPE_DIM + self.rope)
        self.rows = normal(random, self.length, self.latent + self.rope)
        self.gain = 1 + normal(random, self.latent) / 4
        self.frequencies = random.uniform(0, 1, self.rope // 2)
        self.pages = random.permutation(-(-self.length // self.block_size)).astype(np.int32)

    def run(self, stops, threads=2):
        """Runs chunks that end at `stops`, on a cache that starts as NaN. Returns the outputs and the cached rows."""
        width, shape = self.latent + self.rope, (len(self.pages), self.block_size)
        if self.storage == "uint8":
            row = reference.row_type(self.latent, self.rope)
            cache = np.full((*shape, row.itemsize), 255, np.uint8).view(row)
        else:
            cache = np.full((*shape, width), np.nan, NUMPY_NAMES.get(self.storage, self.storage))
        outs = []
        for start, stop in zip([0, *stops], stops, strict=False):
            inputs = [x[start:stop].copy() for x in (self.absorbed, self.queries, self.rows)]
            outs.append(np.empty_like(inputs[0]))
            rope_table = np.empty((stop - start, self.rope), np.float32)
            op = structs.MLAAttention(
                *map(address, (outs[-1], *inputs, rope_table, self.gain, cache)),
                storage=STORAGE[self.storage],
                block_size=self.block_size,
                heads=self.heads,
                latent_dim=self.latent,
                query_dim=NOPE_DIM + self.rope,
                rope_pairs=self.rope // 2,
                interleaved=self.interleaved,
                window=self.window,
                scale_group_size=128,
                min_absmax=1e-4,
                norm_eps=0.1,
                scale=SCALE,
            )
            with closing(OpRunner(threads)) as runner:
                runner.add_op(structs.RopeTable(address(rope_table), address(self.frequencies), self.rope // 2, 1))
                runner.add_op(op)
                runner.step((start, stop), pages=[self.pages])
        stored = cache[self.pages].reshape(-1, cache.shape[2])[: self.length]
        rows = np.hstack(reference.decode(stored[:, 0])) if self.storage == "uint8" else stored.astype(float)
        return np.concatenate(outs), rows

    def with_rope(self, x):
        return reference_rope(x.astype(float), np.outer(range(self.length), self.frequencies), self.interleaved)

    def exact_rows(self):
        latents, keys = np.split(self.rows, [self.latent], axis=1)
        return np.hstack(
            [latents / np.sqrt(rms(latents, 1) ** 2 + 0.1) * self.gain, self.with_rope(keys[:, None])[:, 0]]
        )

    def attend(self, rows):
        queries = np.concatenate([self.absorbed, self.with_rope(self.queries[:, :, NOPE_DIM:])], axis=2)
        age = np.arange(self.length)[:, None, None] - np.arange(self.length)
        weights = np.exp(queries @ rows.T * SCALE) * ((age >= 0) & (age < self.window))
        return weights / weights.sum(axis=2, keepdims=True) @ rows[:, : self.latent]


PRECISION = {"float32": 1e-6, "float16": 2**-11, "bfloat16": 2**-8, "fp8": 2**-4, "uint8": 2**-4}


@pytest.mark.parametrize("storage", PRECISION)
@settings(quick, max_examples=8)
@given(
    sizes=st.lists(st.sampled_from([1, 2, 13, 101]), min_size=1, max_size=4),
    heads=st.sampled_from([1, 5, 16, 37]),
    latent=st.sampled_from([1, 26, 48]),
    rope=st.sampled_from([2, 6, 64]),
    window=st.sampled_from([1, 23, NO_WINDOW]),
    interleaved=st.booleans(),
    block_size=st.sampled_from([1, 7, 16]),
)
def test_mla_matches_numpy(kernels, storage, sizes, heads, latent, rope, window, interleaved, block_size):
    latent = 128 * (1 + latent % 2) if storage == "uint8" else latent
    problem = MLAProblem(storage, sum(sizes), heads, latent, rope, window, interleaved, block_size)
    found, rows = problem.run(np.cumsum(sizes).tolist())
    assert np.allclose(rows, problem.exact_rows(), rtol=PRECISION[storage], atol=PRECISION[storage] / 32 + 2e-6)
    assert np.abs(found - problem.attend(rows)).max() < 5e-5


@pytest.mark.parametrize("window", [NO_WINDOW, 500, 97])
def test_long_mla_is_invariant_to_chunking_and_threads(kernels, window):
    problem = MLAProblem("float16", 1000, 5, 26, 6, window)
    whole, rows = problem.run([1000], threads=1)
    assert np.abs(whole - problem.attend(rows)).max() < 5e-5
    for threads in 1, 3:
        assert np.array_equal(problem.run([383, 384, 385, 764, 771, 998, 999, 1000], threads)[0], whole)


def test_every_value_is_cached_as_the_nearest_fp8_with_ties_to_even(kernels):
    codes = np.arange(127, dtype=np.uint8).view("float8_e4m3fn").astype(np.float32)
    ties = (codes[1:] + codes[:-1]) / 2
    sizes = np.concatenate([codes, ties, np.nextafter(ties, 0), np.nextafter(ties, 500), [470, 1e30]], dtype=np.float32)
    problem = MLAProblem("fp8", 1, 1, 2, 2 * len(sizes))  # at position 0, RoPE leaves the key as it is
    problem.rows[0, 2:] = values = np.concatenate([sizes, -sizes])
    assert np.array_equal(problem.run([1])[1][0, 2:], values.clip(-448, 448).astype("float8_e4m3fn").astype(float))
