"""JUnit XML in the shapes that the common runners write. pytest's is tested for real with the commands step."""

import io

import pytest

from checks.explain.junit import read_junit

# Each has a document, its numbers of passed, failed and skipped tests, and the name and message of its first failure.
RUNNERS = {
    "surefire": (
        """<?xml version="1.0" encoding="UTF-8"?>
        <testsuite xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" name="shop.CartTest">
          <testcase name="adds" classname="shop.CartTest"><flakyFailure message="once"/></testcase>
          <testcase name="rounds" classname="shop.CartTest">
            <failure message="expected: &lt;1&gt; but was: &lt;2&gt;"><![CDATA[Error
            at shop.CartTest.rounds(CartTest.java:9)]]></failure></testcase>
          <testcase name="later" classname="shop.CartTest"><skipped/></testcase>
        </testsuite>""",
        (1, 1, 1, "shop.CartTest.rounds", "expected: <1> but was: <2>"),
    ),
    "jest": (
        """<testsuites><testsuite name="cart"><testcase classname="cart sums" name="cart sums">
        <failure>Error: expect(received).toBe(expected)\n\nExpected: 3</failure></testcase></testsuite></testsuites>""",
        (0, 1, 0, "cart sums", "Error: expect(received).toBe(expected)"),
    ),
    "go": (
        """<testsuites><testsuite name="shop"><testcase classname="shop" name="TestSum">
        <failure message="Failed">=== RUN   TestSum\n    cart_test.go:8: got 2, want 3</failure>
        </testcase></testsuite></testsuites>""",
        (0, 1, 0, "shop.TestSum", "cart_test.go:8: got 2, want 3"),
    ),
    "ctest": (
        """<testsuite><testcase name="a" classname="a" status="run"/><testcase name="c" status="notrun"/>
        <testcase name="b" classname="b" status="fail"><failure message=""/>
        <system-out>bad sum</system-out></testcase></testsuite>""",
        (1, 1, 1, "b", "bad sum"),
    ),
    "node": (
        """<testsuites><testcase name="later" classname="test"><skipped type="todo" message="true"/>
        <failure message="not yet"/></testcase>
        <testcase name="sums" classname="test"><failure message="boom"/></testcase></testsuites>""",
        (0, 1, 1, "test.sums", "boom"),
    ),
    "nose2": (
        """<testsuite><testcase classname="a.T" name="test_sum"><failure message="test failure">Traceback:
        AssertionError: 2 != 1\n</failure></testcase></testsuite>""",
        (0, 1, 0, "a.T.test_sum", "AssertionError: 2 != 1"),
    ),
    "nested suites with an error of their own": (
        """\ufeff<!-- <b> --><testsuites><testsuite name="all">
        <testsuite name="Cart"><error message="cannot load"/></testsuite>
        <testsuite><testcase name="a"/></testsuite></testsuite></testsuites>""",
        (1, 1, 0, "Cart", "cannot load"),
    ),
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_runners_file_is_read_and_explained(repo, runner):
    document, expected = RUNNERS[runner]
    results = read_junit(io.BytesIO(document.encode()))
    assert (
        results.passed,
        results.failed,
        results.skipped,
        results.failures[0].test,
        results.failures[0].message,
    ) == expected
    explanation = repo.checks("explain", "-", stdin=document.encode())
    assert (explanation["kind"], explanation["cause"]) == ("test-failure", "`{}` failed: `{}`".format(*expected[3:]))


def test_a_file_without_failures_a_damaged_file_and_a_log_that_quotes_one(repo):
    assert repo.checks("explain", "-", stdin=b'<testsuite><testcase name="a"/></testsuite>')["kind"] == "none"
    assert "The JUnit file is damaged" in repo.checks("explain", "-", stdin=b"<testsuite><testcase").refusal
    assert (
        "disk" in repo.checks("explain", "-", stdin=b"writing <testsuite>\nOSError: No space left on device\n")["kind"]
    )


def test_an_external_entity_is_not_read(tmp_path):
    (tmp_path / "secret").write_text("hunter2")
    document = f'<!DOCTYPE a [<!ENTITY e SYSTEM "{tmp_path}/secret">]>'
    document += "<testsuite><testcase><failure>&e;</failure></testcase></testsuite>"
    assert "hunter2" not in repr(read_junit(io.BytesIO(document.encode())))
