"""Which titles mark a change as a bug fix."""

import pytest

from checks.steps.proof.fix_title import is_fix


@pytest.mark.parametrize("title", ["[BugFix]x", "[Cherry-Pick][Bug Fix] x", "fix(a)!: x", "Fixed x", "[OP] fix x"])
def test_a_fix_tag_or_a_leading_verb_marks_a_fix(title):
    assert is_fix(title) is True


@pytest.mark.parametrize("title", ["Fixture for x", "[Docs] Fix a typo", "Add a fix", "fix.py: add x", "", None])
def test_other_uses_of_the_word_do_not_mark_a_fix(title):
    assert is_fix(title) is False
