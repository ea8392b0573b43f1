"""A step has room for every decoding sequence's last token and all of its drafts."""

import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from engine.config import EngineError, StepBudget
from tests.regression.specs import seeded

seqs, drafts, batched = st.integers(1, 64), st.integers(0, 8), st.integers(1, 600)
prefilling_roles = st.sampled_from(["mixed", "prefill"])


def full_decode_step(sequences, draft_count):
    """The oracle: the step itself, token by token."""
    return [token for _ in range(sequences) for token in ["last", *["draft"] * draft_count]]


def test_decode_node_with_two_sequences_and_one_draft_has_room_for_four_tokens():
    assert StepBudget(2, 2048, num_speculative_tokens=1, role="decode").max_step_tokens == 4


def test_decode_node_without_speculation_has_one_token_a_sequence():
    budget = StepBudget(8, 2048, role="decode")
    assert (budget.tokens_per_seq, budget.max_step_tokens) == (1, 8)


@seeded
@given(seqs, batched, drafts)
def test_decode_node_holds_exactly_a_full_step(sequences, tokens, draft_count):
    budget = StepBudget(sequences, tokens, draft_count, "decode")
    assert budget.max_step_tokens == len(full_decode_step(sequences, draft_count))
    assert budget.max_logit_rows == budget.max_step_tokens


@seeded
@given(seqs, batched, drafts, prefilling_roles)
def test_prefilling_node_starts_only_if_a_full_decode_step_fits(sequences, tokens, draft_count, role):
    needed = len(full_decode_step(sequences, draft_count))
    if needed > tokens:
        with pytest.raises(EngineError, match=f"need {needed} tokens"):
            StepBudget(sequences, tokens, draft_count, role)
    else:
        budget = StepBudget(sequences, tokens, draft_count, role)
        assert needed <= budget.max_logit_rows <= budget.max_step_tokens == tokens


@seeded
@given(seqs, batched, drafts)
def test_each_value_that_a_refusal_names_is_the_nearest_that_works(sequences, tokens, draft_count):
    assume(len(full_decode_step(sequences, draft_count)) > tokens)
    given_values = {"max_num_seqs": sequences, "max_num_batched_tokens": tokens, "num_speculative_tokens": draft_count}
    with pytest.raises(EngineError) as refusal:
        StepBudget(**given_values)
    remedies = re.findall(r"(\w+) ([<>])= (\d+)", str(refusal.value))
    assert remedies
    for name, side, value in remedies:
        StepBudget(**given_values | {name: int(value)})
        with pytest.raises(EngineError):
            StepBudget(**given_values | {name: int(value) + (1 if side == "<" else -1)})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((0, 8), "max_num_seqs is 0"),
        ((1, 0), "max_num_batched_tokens is 0"),
        ((1, 8, -1), "num_speculative_tokens is -1"),
        ((1.5, 8), "max_num_seqs is 1.5"),
        ((1, 8, 0, "both"), "'mixed', 'prefill', 'decode'"),
    ],
)
def test_meaningless_values_are_refused_by_name(arguments, cause):
    with pytest.raises(EngineError, match=cause):
        StepBudget(*arguments)
