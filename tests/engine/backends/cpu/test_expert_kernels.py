"""Tests the routing and expert kernels on ragged shapes."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.backends.cpu.abi import structs
from tests.engine.backends.cpu.harness import SILU, WEIGHT_ERROR, OpRunner, address, normal, quick, run_linear


def route(logits, bias, top_k, groups=1, top_k_groups=1, softmax=False, min_weight_sum=0, scale=1):
    out = np.empty((len(logits), 2, top_k), np.float32)
    shape = logits.shape[1], top_k, groups, top_k_groups, softmax
    with closing(OpRunner()) as runner:
        runner.add_op(structs.Route(*map(address, (out, logits, bias)), *shape, min_weight_sum, scale, 0))
        runner.step((0, len(logits)))
    return out[:, 0].astype(int), out[:, 1]


@quick
@given(st.integers(1, 6), st.integers(2, 13), st.booleans(), st.sampled_from([0, 1e-20, 0.9]), st.data())
def test_routing_matches_numpy(kernels, groups, size, softmax, min_weight_sum, data):
    top_k_groups = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, top_k_groups * size))
    random = np.random.default_rng([groups, size])
    logits = normal(random, 5, groups * size)
    bias = normal(random, groups * size) / 4 - 1  # makes biased scores negative, which must not matter
    chosen, weights = route(logits, bias, top_k, groups, top_k_groups, softmax, min_weight_sum, 2.5)
    for row, found, found_weights in zip(np.exp(logits.astype(float)), chosen, weights, strict=True):
        scores = row / (row.sum() if softmax else 1 + row)
        biased_scores = scores + bias
        group_scores = np.sort(biased_scores.reshape(groups, size))[:, -2:].sum(axis=1)
        best_groups = np.argsort(-group_scores)[:top_k_groups]
        expected = [expert for expert in np.argsort(-biased_scores) if expert // size in best_groups][:top_k]
        assert found.tolist() == expected
        divisor = max(scores[expected].sum(), min_weight_sum) if min_weight_sum else 1
        assert np.allclose(found_weights, 2.5 * scores[expected] / divisor)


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
def test_experts_are_bit_identical_to_separate_linear_ops(
    kernels, storage, tokens, width, size, first, count, has_residual
):
    """Each token selects three of seven experts. This rank has `count` of them, starting at `first`."""
    random = np.random.default_rng([tokens, width, size])
    x, gain, residual = normal(random, tokens, width), normal(random, width), normal(random, tokens, width)
    experts = [(normal(random, 2, size, width) / 8, normal(random, width, size) / 8) for _ in range(count)]
    routes = np.float32([[random.permutation(7)[:3], random.uniform(0, 1, 3)] for _ in range(tokens)])
    out, hidden, expert_outputs = (
        np.full((tokens, columns), np.nan, np.float32) for columns in (width, 3 * size, 3 * width)
    )
    with closing(OpRunner()) as runner:
        ups = (structs.GroupMatrix * count)(*((address(gain), runner.pack(storage, *up)) for up, _ in experts))
        downs = (structs.GroupMatrix * count)(*((None, runner.pack(storage, down)) for _, down in experts))
        pointers = map(address, (out, x, routes, residual if has_residual else None, hidden, expert_outputs))
        runner.add_op(structs.Experts(*pointers, ups, downs, first, count, 3, width, 0.1, 0, SILU))
        runner.step((0, tokens))

    outputs = [run_linear(storage, run_linear(storage, x, list(up), gain, eps=0.1), [down]) for up, down in experts]
    expected = residual * has_residual
    for token, (chosen, weights) in enumerate(routes):
        for expert, weight in zip(chosen.astype(int) - first, weights, strict=True):
            if 0 <= expert < count:
                expected[token] += weight * outputs[expert][token]
    assert np.array_equal(out, expected)
