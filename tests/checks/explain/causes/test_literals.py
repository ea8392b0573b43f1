"""The literal text that is extracted from a pattern occurs in every match of the pattern."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checks.explain.causes.literals import required_literals


@pytest.mark.parametrize(
    ("pattern", "texts"),
    [
        (r"\d+ errors? in", [" error"]),
        ("ab|cd|ef", ["ab", "cd", "ef"]),
        ("abc(?:def|ghi)", ["abc"]),
        (r"\x41bc", ["bc"]),
    ],
)
def test_a_pattern_is_searched_for_by_its_longest_and_fewest_literals(pattern, texts):
    assert required_literals(pattern) == texts


ATOMS = st.sampled_from(["a", "b", "cd", r"\.", r"\d", "[a|)]", "."])
EXPRESSIONS = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.tuples(inner, inner).map("".join),
        st.tuples(inner, inner).map("|".join),
        st.tuples(inner, st.sampled_from(["", "?", "*", "+", "{0,2}", "+?", "??"])).map(lambda x: f"(?:{x[0]}){x[1]}"),
        st.tuples(ATOMS, st.sampled_from("?*+")).map("".join),
        inner.map(lambda x: f"(?!{x}z)"),
    ),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(EXPRESSIONS, st.lists(st.text("abcd.1", max_size=6), min_size=8))
def test_every_match_contains_one_of_the_literals(pattern, texts):
    for text in texts:
        if found := re.search(pattern, text):
            assert any(literal in found[0] for literal in required_literals(pattern))
