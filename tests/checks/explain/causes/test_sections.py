"""The lines around an error give its test, its message and its location. Each log is in its tool's own format."""

import pytest

from tests.checks.explain.logs import (
    NOISE,
    explain,
)

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line {}, in f\n    f()\n'
DASHES = "-" * 70 + "\n"
FAILED_TESTS = {
    "unittest: the last of chained errors": (
        f"ERROR: test_x (a.T.test_x)\n{DASHES}{TRACEBACK.format(2) * 5}KeyError: 'k'\n\n"
        f"During handling of the above exception, another exception occurred:\n\n{TRACEBACK.format(4)}ValueError: 7\n",
        "`test_x (a.T.test_x)` failed: `ValueError: 7`",
    ),
    "unittest: an exception with an odd name": (
        f"ERROR: test_x (a.T.test_x)\n{DASHES}{TRACEBACK.format(2)}a.Stale: too old\n\n{DASHES}Ran 1 test\n",
        "`test_x (a.T.test_x)` failed: `a.Stale: too old`",
    ),
    "pytest: captured output is not the error": (
        "___ test_x ___\n\nE   assert 1 == 2\n--- Captured stdout call ---\nE   printed\n"
        "FAILED a.py::test_other - x\nFAILED a.py::test_x - assert 1 == 2\n",
        "`a.py::test_x` failed: `assert 1 == 2`",
    ),
    "pytest: only a summary": ("FAILED a.py::test_x\n", "`a.py::test_x` failed"),
    "go: a subtest": (
        "--- FAIL: TestRows (0.00s)\n    --- FAIL: TestRows/few (0.00s)\n        --- FAIL: TestRows/few/one (0.00s)\n"
        "        a_test.go:3: too few\nFAIL\n",
        "`TestRows/few` failed",
    ),
    "go: what a test prints is no subtest": ("--- FAIL: TestA (0.00s)\n    inner ... FAIL\n", "`TestA` failed"),
    "go: a test of the same name in pytest's summary": (
        "--- FAIL: test_x (0.00s)\n    it is 3\n=== summary ===\nFAILED a.py::test_x\n",
        "`test_x` failed: `it is 3`",
    ),
    "go: the log ends at the heading": ("--- FAIL: TestRows (0.00s)\n", "`TestRows` failed"),
    "go: the next test's lines are its own": (
        "--- FAIL: TestA (0.00s)\n    it is 3\n--- PASS: TestB (0.00s)\n    cannot be, but is\n",
        "`TestA` failed: `it is 3`",
    ),
    "go: the likeliest of its lines": (
        "--- FAIL: TestA (0.00s)\n    Error Trace: a_test.go:3\n    error: 2 rows\n    a.c:1:1: error: no rows\n",
        "`TestA` failed: `a.c:1:1: error: no rows`",
    ),
    "cargo: what leads up to the message": (
        "---- rows stdout ----\n\nthread 'rows' panicked at src/lib.rs:2:13:\n12345\ntoo few\n",
        "`rows` failed: `too few`",
    ),
    "mocha: a line for each level of the name": (
        "  1 failing\n\n  1) Ledger\n       totals\n         adds up:\n     AssertionError: 1 == 2\n",
        "`Ledger totals adds up` failed: `AssertionError: 1 == 2`",
    ),
    "mocha: a name on one line": (
        "  1 failing\n\n  1) adds up:\n     AssertionError: 1 == 2\n     Stack:\n",
        "`adds up` failed: `AssertionError: 1 == 2`",
    ),
    "minitest: the name on the next line": (
        "  1) Error:\nLedgerTest#test_total:\nNameError: no rows\n",
        "`LedgerTest#test_total` failed: `NameError: no rows`",
    ),
    "rspec: a later colon is no part of the name": (
        "Failures:\n\n  1) Ledger adds up\n     Failure/Error: expect(1).to eq 2\n     Diff:\n",
        "`Ledger adds up` failed: `Failure/Error: expect(1).to eq 2`",
    ),
    "a bare FAIL, then another test's name": ("rows ... FAIL\ncolumns are kept\n", "`rows` failed"),
    "a bare FAIL, then an error": ("rows ... FAIL\ncannot add\n", "`rows` failed: `cannot add`"),
}


@pytest.mark.parametrize(("log", "cause"), FAILED_TESTS.values(), ids=FAILED_TESTS)
def test_a_failed_test_is_named_with_its_message(log, cause):
    assert explain(NOISE + log).cause == cause


@pytest.mark.parametrize(
    ("log", "kind", "named", "absent"),
    [
        (
            "no tabs......Failed\n- hook id: x\n+ set -x\ntabs are banned\nerror: in a.txt\n",
            "lint",
            "are banned",
            "a.txt",
        ),
        ("* What went wrong:\nExecution failed for task ':a'.\n> The ledger is stale\n", "error", "is stale", "task"),
        ("* What went wrong:\nKeyError: 'rows'\n", "exception", "'rows'", "What"),
        ("--- FAIL: TestA (0.00s)\n    KeyError: 1\n    No space left on device\n", "disk-full", "`TestA`", "KeyError"),
        (
            "___ test_x ___\n" + NOISE + "E   OSError: No space left on device\n" * 2,
            "disk-full",
            "`test_x`",
            "building",
        ),
        ("rows ... FAIL\n" + NOISE + "No space left on device\n", "disk-full", "No space", "rows"),
        ("error[E0308]: mismatched types\n --> src/a.rs:2:5\n", "compile", "`src/a.rs:2:5`", "-->"),
        ("/a/b.js\n  1:1  warning  odd  x\n  7:3  error  'y' is unused  z\n", "lint", "`/a/b.js:7`", "odd"),
        ("___ ERROR collecting a.py ___\nE   ImportError: No module named 'x'\n", "collection", "named 'x'", "___"),
        ("fatal: Could not resolve host: example.com\n", "network", "fatal: Could", "building"),
        ("b.js\n  7:3 cannot parse\n", "error", "cannot parse", "b.js"),
        (
            'Fatal Python error: Aborted\n  File "/usr/lib/python3/os.py", line 1 in g\n  File "a.py", line 3 in f\n',
            "crash",
            "`a.py:3`",
            "os.py",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_the_cause_takes_from_the_lines_around_it_only_what_belongs_to_it(log, kind, named, absent):
    found = explain(NOISE + log)
    assert found.kind == kind, found.cause
    assert named in found.cause
    assert absent not in found.cause


def test_of_pytests_chained_errors_the_last_was_raised():
    log = "___ test_x ___\nE   KeyError: 'k'\n\n" + "    x = 1\n" * 15 + "E   assert 1 == 2\n"
    assert explain(log).cause == "`test_x` failed: `assert 1 == 2`"
