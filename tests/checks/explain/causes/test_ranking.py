"""Of several lines that could be the cause, the right one is chosen."""

import pytest

from tests.checks.explain.logs import (
    NOISE,
    explain,
    github_job,
    github_step,
)

ERROR_LINE = "frobnicate: cannot open the ledger 'q3.ldg'"
GAP = "working\n" * 5
CONTESTS = {
    "a file:line that says `cannot`, over a later one": f"a.ldg:1:1: cannot WIN\n{GAP}b.ldg:1:1: two rows\n",
    "a label in a name, over a later failure word": f"at noon ledgerError: WIN\n{GAP}cannot go on\n",
    "an error annotation, over a later label": f"##[error]WIN\n{GAP}error: other\n",
    "a failure word with a stack trace": "cannot WIN\n    at f (a.js:1)\n    at g (a.js:2)\nworking\ncannot go on\n",
    "a failure word with supporting lines": "cannot WIN\nexpected 1\ngot 2\nworking\ncannot go on\n",
    "a known cause, whatever else its line says": f"Would reformat: warning_WIN.py warning\n{GAP}cannot go on\n",
    "the first of adjacent failure words": "cannot WIN\nworking\nworking\ncannot go on\n" + "expected 1\n" * 3,
    "the later of failure words that lie apart": "cannot start\nworking\nworking\nworking\ncannot WIN\n",
    "a label, over the failure word before it": "cannot start\nerror: WIN\n",
    "the first of a series of compile errors": f"a.c:1:1: error: WIN\n{NOISE}a.c:2:1: error: other\n",
    "a later series of compile errors": f"a.c:1:1: error: other\n{NOISE * 4}a.c:2:1: error: WIN\n",
    "a compile error after a success": "a.c:1:1: error: other\nBUILD SUCCESS\na.c:2:1: error: WIN\n",
    "the last of uncaught exceptions": f"KeyError: other\n{GAP}KeyError: WIN\n",
    "a failed test long ago, over a late failure word": f"FAILED a.py::WIN\n{NOISE * 9}cannot go on\n",
    "a known cause long ago, over a late error": f"Would reformat: WIN.py\n{NOISE * 20}a.ldg:1:1: cannot go on\n",
    "a late failure word, over a label long ago": f"error: other\n{NOISE * 9}cannot WIN\n",
    "a late label, over a known cause long ago": f"a.c:1:1: error: other\n{NOISE * 20}KeyError: WIN\n",
    "a known cause that a success follows, over a weak line": "a.c:1:1: error: WIN\nBUILD SUCCESS\nexpected 1\n",
    "a root cause that is printed after its symptom": "NCCL error: remote process exited\nSegmentation fault  WIN\n",
}


@pytest.mark.parametrize("log", CONTESTS.values(), ids=CONTESTS)
def test_the_line_that_says_win_is_chosen(log):
    found = explain(github_job(github_step("./ci", log, 1)))
    assert "WIN" in found.excerpt.text.split("\n")[found.line - found.excerpt.start]


def cause_line(explanation):
    return explanation.excerpt.text.split("\n")[explanation.line - explanation.excerpt.start]


def test_an_error_that_the_step_recovered_from_does_not_win():
    log = f"ERROR: Could not resolve host: mirror.example.com\nSuccessfully installed demo-1.0\n{ERROR_LINE}\n"
    assert cause_line(explain(log)) == ERROR_LINE


def test_the_runners_time_limit_outranks_the_error_just_before_it():
    log = "a.c:1:1: error: stale\nThe job exceeded the maximum time limit for jobs, and has been terminated.\n"
    assert explain(log).kind == "timeout"
