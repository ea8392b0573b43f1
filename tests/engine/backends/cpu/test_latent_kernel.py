"""The native MLA op against NumPy in float64, over contexts long enough for several segments, spans and threads."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.backends.cpu.abi import STORAGE, structs
from tests.engine.backends.cpu.test_kernels import NUMPY_NAMES, Bench, address, normal, quick, rms, rotated
from tests.regression.mla_shape import reference

PLAIN, SCALE = 3, 0.2


class Problem:
    def __init__(self, storage, length, heads, latent, rope, window=2**31 - 1, interleaved=True, block_size=16):
        vars(self).update({name: value for name, value in locals().items() if name != "self"})
        random = np.random.default_rng([length, heads, latent])
        self.absorbed, self.queries = normal(random, length, heads, latent), normal(random, length, heads, PLAIN + rope)
        self.rows, self.gain = normal(random, length, latent + rope), 1 + normal(random, latent) / 4
        self.frequencies = random.uniform(0, 1, rope // 2)
        self.pages = random.permutation(-(-length // block_size)).astype(np.int32)

    def run(self, stops, threads=2):
        """In chunks that end at `stops`, into a cache that starts as NaN. Gives the outputs and the stored rows."""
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
            pointers = map(address, (outs[-1], *inputs, rope_table, self.gain, cache))
            sizes = self.block_size, self.heads, self.latent, PLAIN + self.rope, self.rope // 2, self.interleaved
            with closing(Bench(threads)) as bench:
                bench.add(structs.RopeTable(address(rope_table), address(self.frequencies), self.rope // 2, 1))
                bench.add(
                    structs.MLAAttention(*pointers, STORAGE[self.storage], *sizes, self.window, 128, 1e-4, 0.1, SCALE)
                )
                bench.step((start, stop), pages=[self.pages])
        stored = cache[self.pages].reshape(-1, cache.shape[2])[: self.length]
        rows = np.hstack(reference.decode(stored[:, 0])) if self.storage == "uint8" else stored.astype(float)
        return np.concatenate(outs), rows

    def turned(self, x):
        return rotated(x.astype(float), np.outer(range(self.length), self.frequencies), self.interleaved)

    def exact_rows(self):
        latents, keys = np.split(self.rows, [self.latent], axis=1)
        return np.hstack([latents / np.sqrt(rms(latents, 1) ** 2 + 0.1) * self.gain, self.turned(keys[:, None])[:, 0]])

    def attend(self, rows):
        queries = np.concatenate([self.absorbed, self.turned(self.queries[:, :, PLAIN:])], axis=2)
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
    window=st.sampled_from([1, 23, 2**31 - 1]),
    interleaved=st.booleans(),
    block_size=st.sampled_from([1, 7, 16]),
)
def test_latent_attention(kernels, storage, sizes, heads, latent, rope, window, interleaved, block_size):
    latent = 128 * (1 + latent % 2) if storage == "uint8" else latent
    problem = Problem(storage, sum(sizes), heads, latent, rope, window, interleaved, block_size)
    found, rows = problem.run(np.cumsum(sizes).tolist())
    assert np.allclose(rows, problem.exact_rows(), rtol=PRECISION[storage], atol=PRECISION[storage] / 32 + 2e-6)
    assert np.abs(found - problem.attend(rows)).max() < 5e-5


@pytest.mark.parametrize("window", [2**31 - 1, 500, 97])
def test_a_long_context_gives_the_same_bits_however_it_is_cut_and_threaded(kernels, window):
    problem = Problem("float16", 1000, 5, 26, 6, window)
    whole, rows = problem.run([1000], threads=1)
    assert np.abs(whole - problem.attend(rows)).max() < 5e-5
    for threads in 1, 3:
        assert np.array_equal(problem.run([383, 384, 385, 764, 771, 998, 999, 1000], threads)[0], whole)


def test_every_value_is_cached_as_the_nearest_fp8_with_ties_to_even(kernels):
    codes = np.arange(127, dtype=np.uint8).view("float8_e4m3fn").astype(np.float32)
    ties = (codes[1:] + codes[:-1]) / 2
    sizes = np.concatenate([codes, ties, np.nextafter(ties, 0), np.nextafter(ties, 500), [470, 1e30]], dtype=np.float32)
    problem = Problem("fp8", 1, 1, 2, 2 * len(sizes))  # at position 0, RoPE leaves the key as it is
    problem.rows[0, 2:] = values = np.concatenate([sizes, -sizes])
    assert np.array_equal(problem.run([1])[1][0, 2:], values.clip(-448, 448).astype("float8_e4m3fn").astype(float))
