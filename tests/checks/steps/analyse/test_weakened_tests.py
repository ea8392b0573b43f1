"""Tests that are deleted, skipped or loosened."""

import pytest

from checks.steps.analyse.weakened_tests import find_weakened_tests, removed_definitions
from tests.checks.steps.analyse.edits import messages_after_edit, versions


def weakenings(before, after, removed=()):
    return [
        (found.case, found.facts["test"], found.line)
        for found in find_weakened_tests([versions(before, after)], removed)
    ]


def test_a_skip_is_new_only_if_the_test_had_none_of_its_kind():
    test = "class TestA:\n    def test_a(self): assert f()\n"
    assert weakenings(test, "@unittest.skipIf(x)\n" + test) == [("skipped", "TestA.test_a", 1)]
    assert weakenings("@unittest.skipIf(x)\n" + test, "@pytest.mark.skipif(x)\n" + test) == []
    assert weakenings(test, "@slow\nclass TestA:\n    def test_a(self): assert f()\n") == []
    assert weakenings(test, "other = pytest.mark.skip\n" + test) == []


TWO_ASSERTIONS = "def test_a():\n    assert f(1) == 2\n    assert f(2) == 3\n"
OTHER_TEST = "def test_b():\n    assert g('a long way', 'from the other')\n"


@pytest.mark.parametrize(
    "after",
    [
        "@parametrize('x, y', [(1, 2), (2, 3)])\ndef test_a(x, y):\n    assert f(x) == y\n" + OTHER_TEST,
        "def test_a():\n    assert f(1) == 2\ndef test_c():\n    assert f(2) == 3\n" + OTHER_TEST,
        "class TestA:\n    def test_a(self):\n        assert h(7)\n        assert h(8)\n" + OTHER_TEST,
        OTHER_TEST + "    assert f(5) == 6\n    assert f(7) == 8\n",
        "@parametrize('x', [f(1), f(2)])\n" + OTHER_TEST.replace("g(", "f(") + "def helper(): pass",
    ],
    ids=["rows", "split", "moved", "merged", "merged as rows"],
)
def test_checks_that_are_only_moved_are_not_lost(after):
    assert weakenings(TWO_ASSERTIONS + OTHER_TEST, after) == []


def test_a_test_is_not_merged_into_one_that_the_change_left_alone():
    untouched = "def test_b():\n    assert f(9)\n"
    after = untouched + "def test_c():\n    assert h(1, 'x')\n    assert h(2, 'y')\n"
    assert [(case, test) for case, test, _ in weakenings(untouched + TWO_ASSERTIONS, after)] == [("deleted", "test_a")]


def test_a_test_may_be_deleted_with_the_function_that_it_tests():
    assert weakenings(TWO_ASSERTIONS.replace("f(", "pkg.f("), "", {"f"}) == []
    assert weakenings(TWO_ASSERTIONS, "", {"g"}) == [("deleted", "test_a", 1)]


def test_deleting_a_function_that_is_not_a_test_is_not_reported():
    assert weakenings(TWO_ASSERTIONS.replace("test_a", "check_a"), "") == []


def test_a_test_that_kept_its_checks_is_not_blamed_for_those_that_another_lost():
    after = TWO_ASSERTIONS.replace("    assert f(2) == 3\n", "") + OTHER_TEST
    assert weakenings(TWO_ASSERTIONS + OTHER_TEST, after) == [("fewer", "test_a", 1)]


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
    assert weakenings("def test_a():\n    assert f(2, 'long') == 3\n" + before.format(kept), after.format(kept)) == []


def test_a_definition_that_moved_to_another_file_is_not_removed():
    assert removed_definitions([versions("def f(): pass\nclass K: pass", ""), versions("", "def f(): pass")]) == {"K"}


TEST = "def test_a():\n    assert f(1) == 2\n    assert f(2) == approx(3, rel=1e-6)\n"
TEST += "    with raises(KeyError):\n        f(0)\n"


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("", "was deleted"),
        (None, "was deleted"),
        ("def test_other():\n" + "    assert g()\n" * 4, "was deleted"),
        ("@pytest.mark.skip\n" + TEST, "now skipped"),
        ("pytestmark = [pytest.mark.xfail(strict=False)]\n" + TEST, "now skipped"),
        (TEST.replace("    assert f(1) == 2\n", ""), "fewer assertions"),
        (TEST.replace("== 2", ">= 2"), "now accepts results"),
        (TEST.replace(" == 2", ""), "now accepts results"),
        (TEST.replace("1e-6", "1e-2"), "now accepts results"),
        (TEST.replace("KeyError", "Exception"), "now accepts results"),
        (TEST.replace("test_a", "test_b"), None),
        (TEST.replace("== 2", "== 3").replace("1e-6", "1e-9"), None),
    ],
)
def test_the_message_says_how_a_test_was_weakened(repo, after, expected):
    messages = messages_after_edit(repo, "tests/test_a.py", TEST, after)
    assert [expected in message for message in messages] == ([True] if expected else [])
