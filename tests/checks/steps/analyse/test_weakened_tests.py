"""Tests that are deleted, skipped or loosened."""

import pytest

from checks.steps.analyse.weakened_tests import find_weakened_tests
from tests.checks.steps.analyse.edits import versions


def found(before, after, removed=()):
    return [
        (seen.case, seen.facts["test"], seen.line) for seen in find_weakened_tests([versions(before, after)], removed)
    ]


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
    assert found(f"def test_a():\n    {old}", f"def test_a():\n    {new}") == [("looser", "test_a", 2)] * looser


def test_a_skip_is_new_only_if_the_test_had_none_of_its_kind():
    test = "class TestA:\n    def test_a(self): assert f()\n"
    assert found(test, "@unittest.skipIf(x)\n" + test) == [("skipped", "TestA.test_a", 1)]
    assert found("@unittest.skipIf(x)\n" + test, "@pytest.mark.skipif(x)\n" + test) == []
    assert found(test, "@slow\nclass TestA:\n    def test_a(self): assert f()\n") == []
    assert found(test, "other = pytest.mark.skip\n" + test) == []


TWO = "def test_a():\n    assert f(1) == 2\n    assert f(2) == 3\n"
OTHER = "def test_b():\n    assert g('a long way', 'from the other')\n"


@pytest.mark.parametrize(
    "after",
    [
        "@parametrize('x, y', [(1, 2), (2, 3)])\ndef test_a(x, y):\n    assert f(x) == y\n" + OTHER,
        "def test_a():\n    assert f(1) == 2\ndef test_c():\n    assert f(2) == 3\n" + OTHER,
        "class TestA:\n    def test_a(self):\n        assert h(7)\n        assert h(8)\n" + OTHER,
        OTHER + "    assert f(5) == 6\n    assert f(7) == 8\n",
        "@parametrize('x', [f(1), f(2)])\n" + OTHER.replace("g(", "f(") + "def helper(): pass",
    ],
    ids=["rows", "split", "moved", "merged", "merged as rows"],
)
def test_checks_that_only_change_their_place_are_not_lost(after):
    assert found(TWO + OTHER, after) == []


def test_a_test_is_not_merged_into_one_that_the_change_left_alone():
    untouched = "def test_b():\n    assert f(9)\n"
    after = untouched + "def test_c():\n    assert h(1, 'x')\n    assert h(2, 'y')\n"
    assert [each[:2] for each in found(untouched + TWO, after)] == [("deleted", "test_a")]


def test_a_test_goes_rightly_with_its_subject():
    assert found(TWO.replace("f(", "pkg.f("), "", {"f"}) == []
    assert found(TWO, "", {"g"}) == [("deleted", "test_a", 1)]


def test_a_function_that_is_no_test_may_go():
    assert found(TWO.replace("test_a", "check_a"), "") == []


def test_a_test_that_kept_its_checks_is_not_blamed_for_those_that_another_lost():
    after = TWO.replace("    assert f(2) == 3\n", "") + OTHER
    assert found(TWO + OTHER, after) == [("fewer", "test_a", 1)]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("@parametrize('x', [1])\n{}", "@parametrize('x', [1, 2])\n{}"),
        ("{}", "{}    assert f(9)\n"),
    ],
    ids=["a row", "a last line"],
)
def test_a_test_may_be_merged_into_another_by_an_edit_at_either_end(before, after):
    kept = "def test_b(x):\n    assert f(x)\n"
    assert found("def test_a():\n    assert f(2, 'long') == 3\n" + before.format(kept), after.format(kept)) == []
