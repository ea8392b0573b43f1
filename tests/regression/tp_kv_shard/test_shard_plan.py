"""A rank holds exactly the KV heads that its query heads read, with plain and with gated attention."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config import CacheLayout, EngineError, MoEConfig, ShardPlan
from tests.regression.specs import model_spec, seeded

HEAD_DIM = 2
both_kinds = pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])


def plans(heads, kv_heads, ranks, **config):
    model = model_spec(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=HEAD_DIM, **config)
    return [ShardPlan(model, ranks, rank) for rank in range(ranks)]


@st.composite
def shapes(draw):
    kv_heads, group = draw(st.integers(1, 8)), draw(st.integers(1, 6))
    return kv_heads * group, kv_heads, draw(st.integers(1, kv_heads * group))


def rows_of(projection, heads):
    """A projection whose every row says where it came from."""
    return [(projection, head, row) for head in heads for row in range(HEAD_DIM)]


def load(plan):
    """A rank's fused projection, filled as a weight loader would fill it."""
    attention = plan.model.layers[0].attention
    counts = {"q": attention.heads, "k": attention.kv_heads, "v": attention.kv_heads, "gate": attention.heads}
    stored = {name: rows_of(name, range(count)) for name, count in counts.items()}
    return [stored[name][row] for name, rows in plan.fused_qkv(0).items() for row in rows.indices]


@both_kinds
@pytest.mark.parametrize(
    ("heads", "kv_heads", "expected"),
    [(32, 4, [0, 0, 1, 1, 2, 2, 3, 3]), (8, 4, [0, 0, 1, 1, 2, 2, 3, 3]), (8, 2, [0, 0, 1, 1])],
)
def test_ranks_that_outnumber_kv_heads_share_them_in_order(heads, kv_heads, expected, gated):
    for plan, head in zip(plans(heads, kv_heads, len(expected), gated=gated), expected, strict=True):
        assert [row for row in load(plan) if row[0] in ("k", "v")] == rows_of("k", [head]) + rows_of("v", [head])


def test_nine_heads_with_three_kv_heads_run_on_two_ranks():
    first, second = plans(9, 3, 2)
    assert (first.query_heads(0), first.kv_heads(0), first.kv_map(0)) == (range(5), range(2), (0, 0, 0, 1, 1))
    assert (second.query_heads(0), second.kv_heads(0), second.kv_map(0)) == (range(5, 9), range(1, 3), (0, 1, 1, 1))


@both_kinds
@seeded
@given(shapes())
def test_a_rank_loads_what_its_query_heads_read_and_nothing_else(gated, shape):
    heads, kv_heads, _ = shape
    read_by = [kv_head for kv_head in range(kv_heads) for _ in range(heads // kv_heads)]  # repeat_interleave
    for plan in plans(*shape, gated=gated):
        queries = plan.query_heads(0)
        needed = sorted({read_by[head] for head in queries})
        gate = rows_of("gate", queries) if gated else []
        assert load(plan) == rows_of("q", queries) + rows_of("k", needed) + rows_of("v", needed) + gate
        assert [needed[index] for index in plan.kv_map(0)] == [read_by[head] for head in queries]
        assert CacheLayout.for_plan(plan, "float16", 16).layers[0].width == len(
            rows_of("k", needed) + rows_of("v", needed)
        )


@seeded
@given(shapes(), st.integers(48, 5000), st.integers(48, 5000), st.integers(1, 70))
def test_every_head_column_expert_and_vocabulary_row_has_one_owner(shape, mlp_size, vocab_size, experts):
    heads, _, ranks = shape
    model = plans(*shape, intermediate_size=mlp_size, vocab_size=vocab_size)[0].model
    model = replace(model, layers=(replace(model.layers[0], moe=MoEConfig(experts, 1, mlp_size, "softmax")),))
    everyone = [ShardPlan(model, ranks, rank) for rank in range(ranks)]
    for shares, total, spread in (
        ([plan.query_heads(0) for plan in everyone], heads, 1),
        ([replace(plan, expert_parallel=True).experts(0) for plan in everyone], experts, 1),
        ([plan.vocab_rows().indices for plan in everyone], vocab_size, 1),
        ([plan.mlp_columns(0).indices for plan in everyone], mlp_size, 127),
        ([plan.expert_columns(0).indices for plan in everyone], mlp_size, 127),
    ):
        assert [item for share in shares for item in share] == list(range(total))
        assert max(map(len, shares)) - min(map(len, shares)) <= spread


def test_mlp_columns_split_between_quantisation_groups():
    assert [plan.mlp_columns(0).indices for plan in plans(9, 3, 2, intermediate_size=320)] == [
        range(192),
        range(192, 320),
    ]


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_a_row_parallel_bias_is_added_once(ranks):
    assert sum(plan.adds_row_bias for plan in plans(8, 2, ranks)) == 1


def test_more_ranks_than_query_heads_is_refused_with_the_counts_that_work():
    with pytest.raises(EngineError, match=r"tensor_parallel_size is 10.*use 1 to 9"):
        plans(9, 3, 10)


def test_more_ranks_than_anything_else_that_is_dealt_out_is_refused_too():
    with pytest.raises(EngineError, match="5 MLP columns; use 1 to 5"):
        plans(9, 3, 6, intermediate_size=5)


def test_kv_heads_that_do_not_divide_the_query_heads_are_refused_with_those_that_do():
    with pytest.raises(EngineError, match="could be 1, 3, 9"):
        plans(9, 2, 1)


def test_a_rank_outside_the_group_is_refused():
    with pytest.raises(EngineError, match="rank is 2; expected an integer from 0 to 1"):
        ShardPlan(model_spec(), 2, 2)
