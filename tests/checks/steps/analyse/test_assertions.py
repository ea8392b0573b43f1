"""Edits that make an assertion accept more."""

import pytest

from checks.steps.analyse.weakened_tests import find_weakened_tests
from tests.checks.steps.analyse.edits import versions


@pytest.mark.parametrize(
    ("old", "new", "looser"),
    [
        ("assert f()", "assert True", True),
        ("assert f()", "assert f() or 1", True),
        ("assert f()", "assert False, 'not reached'", False),
        ("assert f()", "assert f() or None", False),
        ("assert f() == g()", "assert f() is g()", False),
        ("assert f() == None", "assert f() is None", False),
        ("assert f() == 1", "assert f() in (1, 2)", True),
        ("assert f() == 1", "assert g() > 1", False),
        ("assert f() == True", "assert f()", False),
        ("assert f() == 1", "assert g()", False),
        ("raises(Exception, f)", "raises(Exception, g)", False),
        ("assert_close(f(), atol=1)", "assert_close(g(), atol=1, rtol=5)", False),
        ("assert_close(f(), atol=1)", "assert_close(f(), atol=2)", True),
        ("assert_close(f(), atol=TOLERANCE, n=1)", "assert_close(f(), atol=2, n=2)", False),
        ("self._check(f(), delta=1)", "self._check(f(), delta=2)", True),
    ],
)
def test_an_assertion_is_looser_only_if_it_accepts_more(old, new, looser):
    expected = [("looser", "test_a", 2)] if looser else []
    change = versions(f"def test_a():\n    {old}", f"def test_a():\n    {new}")
    assert [(found.case, found.facts["test"], found.line) for found in find_weakened_tests([change], ())] == expected
