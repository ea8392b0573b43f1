"""The native routing and expert ops, on ragged shapes."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.backends.cpu.abi import structs
from tests.engine.backends.cpu.test_kernels import WEIGHT_ERROR, Bench, address, linear, normal, quick


def route(logits, bias, active, groups=1, active_groups=1, softmax=False, floor=0, scale=1):
    out = np.empty((len(logits), 2, active), np.float32)
    shape = logits.shape[1], active, groups, active_groups, softmax
    with closing(Bench()) as bench:
        bench.add(structs.Route(*map(address, (out, logits, bias)), *shape, floor, scale, 0))
        bench.step((0, len(logits)))
    return out[:, 0].astype(int), out[:, 1]


@quick
@given(st.integers(1, 6), st.integers(2, 13), st.booleans(), st.sampled_from([0, 1e-20, 0.9]), st.data())
def test_routing(kernels, groups, size, softmax, floor, data):
    active_groups = data.draw(st.integers(1, groups))
    active, random = data.draw(st.integers(1, active_groups * size)), np.random.default_rng([groups, size])
    logits, bias = normal(random, 5, groups * size), normal(random, groups * size) / 4 - 1  # merits below 0 count too
    chosen, weights = route(logits, bias, active, groups, active_groups, softmax, floor, 2.5)
    for row, found, found_weights in zip(np.exp(logits.astype(float)), chosen, weights, strict=True):
        scores = row / (row.sum() if softmax else 1 + row)
        merits = scores + bias
        best = np.argsort(-np.sort(merits.reshape(groups, size))[:, -2:].sum(axis=1))[:active_groups]
        expected = [expert for expert in np.argsort(-merits) if expert // size in best][:active]
        assert found.tolist() == expected
        assert np.allclose(found_weights, 2.5 * scores[expected] / (max(scores[expected].sum(), floor) if floor else 1))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 0])
@pytest.mark.parametrize("softmax", [False, True])
def test_logits_that_are_tied_or_not_finite_still_choose_distinct_experts(kernels, value, softmax):
    (chosen,), _ = route(np.full((1, 12), value, np.float32), None, 5, 4, 2, softmax)
    assert len(set(chosen)) == 5 and set(chosen) <= set(range(12))


@pytest.mark.parametrize("storage", WEIGHT_ERROR)
@settings(quick, max_examples=8)
@given(
    st.integers(1, 30), st.integers(1, 150), st.integers(1, 150), st.integers(0, 3), st.integers(0, 4), st.booleans()
)
def test_experts_give_the_bits_of_their_linears_token_by_token(
    kernels, storage, tokens, width, size, first, count, added
):
    """Of seven experts, each token takes three, and `count` are held here."""
    random = np.random.default_rng([tokens, width, size])
    x, gain, residual = normal(random, tokens, width), normal(random, width), normal(random, tokens, width)
    experts = [(normal(random, 2, size, width) / 8, normal(random, width, size) / 8) for _ in range(count)]
    routes = np.float32([[random.permutation(7)[:3], random.uniform(0, 1, 3)] for _ in range(tokens)])
    out, hidden, parts = (np.full((tokens, columns), np.nan, np.float32) for columns in (width, 3 * size, 3 * width))
    with closing(Bench()) as bench:
        ups = (structs.Member * count)(*((address(gain), bench.pack(storage, *up)) for up, _ in experts))
        downs = (structs.Member * count)(*((None, bench.pack(storage, down)) for _, down in experts))
        pointers = map(address, (out, x, routes, residual if added else None, hidden, parts))
        bench.add(structs.Experts(*pointers, ups, downs, first, count, 3, width, 0.1, 0))
        bench.step((0, tokens))

    outputs = [linear(storage, linear(storage, x, list(up), gain, eps=0.1), [down]) for up, down in experts]
    expected = residual * added
    for token, (chosen, weights) in enumerate(routes):
        for expert, weight in zip(chosen.astype(int) - first, weights, strict=True):
            if 0 <= expert < count:
                expected[token] += weight * outputs[expert][token]
    assert np.array_equal(out, expected)
