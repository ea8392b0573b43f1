"""The output of a tool that `known.toml` does not list is weighed by its wording."""

import pytest

from checks.explain.causes.weighted_log import WeightedLog
from checks.explain.log_line import LogLine
from tests.checks.explain.logs import (
    CI_SYSTEMS,
    NOISE,
    explain,
)

ERROR_LINE = "frobnicate: cannot open the ledger 'q3.ldg'"


def cause_line(explanation):
    return explanation.excerpt.text.split("\n")[explanation.line - explanation.excerpt.start]


@pytest.mark.parametrize(
    "fault",
    [
        ERROR_LINE,
        "[12:00:01.5] FATAL ledger q3 is out of balance",
        "ledger.ldg:14:2: two entries share a date",
        "  ✘ the ledger q3 is out of balance",
        "** (LedgerError) q3 is out of balance",
        "! Undefined control sequence.",
        "错误：账本 q3 不平衡",
    ],
)
@pytest.mark.parametrize("system", [str, *CI_SYSTEMS])
def test_an_unknown_tool_is_ranked_by_its_words(fault, system):
    found = explain(system(f"{NOISE}{fault}\n{NOISE[:900]}\nmake: *** [Makefile:2: all] Error 1\n"))
    assert fault.endswith(cause_line(found).strip()[-20:])
    assert not found.rerun


@pytest.mark.parametrize(
    "harmless",
    [
        "checking for error_at_line... no",
        "cc -Werror -c src/error.c -o build/error.o",
        "tests/test_errors.py::test_fatal_error[Segmentation fault] PASSED [ 10%]",
        "  ✓ reports an error: no space left on device",
        "test_failure (tests.T.test_failure) ... ok",
        "Tests run: 12, Failures: 0, Errors: 0",
        "Collecting exceptiongroup",
        "warning: cannot find the manual's index",
        "curl: (28) Connection timed out, retrying in 2 seconds",
        "make: [Makefile:9: clean] Error 1 (ignored)",
        "rm: cannot remove 'out': No such file or directory",
        "bash: line 4: kill: (4242) - No such process",
        "+ echo 'ERROR: the build failed'",
    ],
)
def test_a_harmless_line_neither_wins_nor_fails_a_log(harmless):
    assert cause_line(explain(f"{harmless}\n{NOISE}{ERROR_LINE}\n{NOISE[:900]}\n{harmless}\n")) == ERROR_LINE
    assert explain(f"{NOISE}{harmless}\n{NOISE[:300]}").kind == "none"


def test_ordinary_and_blank_lines_are_no_evidence():
    assert not any(WeightedLog.of([LogLine(1, "working"), LogLine(2, ""), LogLine(3, "ok 1 cannot fail")]).weights)
