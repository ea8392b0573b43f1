"""A cause is found anywhere in a large log, in bounded memory."""

import gzip
import io
import tracemalloc

import pytest

from checks.explain.explain_log import explain_log
from tests.checks.explain.logs import (
    NOISE,
    explain,
    github,
    github_job,
    github_step,
    words,
)

ERROR_LINE = "a.cc:2:19: error: ‘rows’ was not declared"
LOG = f"{NOISE}{ERROR_LINE}\n{NOISE}"
FILLER = "building one more part of the project, as planned, and with nothing at all to remark on\n" * 25_000


@pytest.mark.parametrize(
    "log",
    [
        pytest.param(lambda: FILLER + LOG, id="at the end"),
        pytest.param(lambda: LOG + FILLER, id="at the start"),
        pytest.param(lambda: github(FILLER + LOG), id="in a long step"),
        pytest.param(
            lambda: github_job(github_step("./ci", LOG, 1), github_step("cat logs", "error: dump\n" * 50_000)),
            id="before a dump",
        ),
        pytest.param(
            lambda: ("error: poll 1, retrying\n" * 900 + ERROR_LINE + "\n") + "error: poll 2, retrying\n" * 60_000,
            id="in a flood",
        ),
    ],
)
def test_a_cause_anywhere_in_a_large_log_keeps_its_line_number(log):
    text = log()
    assert explain(text).line == text.count("\n", 0, text.index(ERROR_LINE)) + 1


def test_a_large_log_with_cr_line_ends_keeps_its_line_numbers():
    assert explain((FILLER + LOG + FILLER).replace("\n", "\r")).line == 25_000 + 61


def test_memory_does_not_grow_with_the_log():
    def peak(megabytes):
        log = io.BytesIO(gzip.compress(b"error " * (megabytes << 20), 1))
        tracemalloc.start()
        explain_log(log, words())
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(4) < peak(1) + (1 << 20)
