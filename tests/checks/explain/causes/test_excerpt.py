"""Which lines are quoted around the cause."""

import pytest

from tests.checks.explain.logs import (
    NOISE,
    explain,
)

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line {}, in f\n    f()\n'


def excerpt_lines(log):
    return explain(log).excerpt.text.split("\n")


def test_an_excerpt_is_twenty_lines_with_a_few_before_the_cause_and_the_rest_after():
    lines = excerpt_lines(f"{NOISE}error: stale\n{NOISE[:700]}")
    assert len(lines) == 20
    assert 2 <= lines.index("error: stale") <= 6


@pytest.mark.parametrize(
    "body",
    [TRACEBACK.format(1) + "  g()\n" * 8 + "KeyError: 1\n", "___ test_x ___\n" + "x = 1\n" * 10 + "E   KeyError: 1\n"],
    ids=["traceback", "heading"],
)
def test_an_excerpt_opens_with_the_traceback_or_the_heading_of_its_error(body):
    assert excerpt_lines(NOISE + body + NOISE[:700])[0] == body.split("\n")[0]


def test_an_excerpt_does_not_start_at_the_traceback_of_another_error():
    assert "Traceback" not in excerpt_lines(f"{NOISE}{TRACEBACK.format(1)}{NOISE[:300]}\nKeyError: 1\n{NOISE[:700]}")[0]


def test_an_excerpt_moves_to_include_other_evidence():
    assert "expected 3" in excerpt_lines(f"{NOISE}expected 3\nrow\nrow\nrow\nrow\nerror: stale\n{NOISE[:700]}")


def test_an_excerpt_has_no_blank_ends():
    assert excerpt_lines(NOISE + "\n" * 30 + "error: stale\n" + "\n" * 25 + "bye\n") == ["error: stale"]
    assert excerpt_lines(NOISE + "error: stale\nbye\n" + "\n" * 16 + "later\n")[-1] != ""
