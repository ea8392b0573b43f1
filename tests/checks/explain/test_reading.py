"""A log gives the same answer however it was saved or sent, and whatever its size."""

import gzip
import io
import os
import threading
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checks.explain.explain_log import explain_log
from tests.checks.explain.logs import NOISE, STAMP, SYSTEMS, explained, fail, github, job, step, words

FAULT = "a.cc:2:19: error: ‘rows’ was not declared"
LOG = f"{NOISE}{FAULT}\n{NOISE}"
FILLER = "building one more part of the project, as planned, and with nothing at all to remark on\n" * 25_000


def each_line(change):
    return "".join(f"{change(line)}\n" for line in LOG.splitlines()).encode()


SAVED = {
    "CRLF": LOG.replace("\n", "\r\n").encode(),
    "CR": LOG.replace("\n", "\r").encode(),
    "CR, with a final LF": LOG.replace("\n", "\r").encode() + b"\n",
    "CR, in UTF-16 and gzip": gzip.compress(LOG.replace("\n", "\r").encode("utf-16")),
    "CR CR LF": LOG.replace("\n", "\r\r\n").encode(),
    "a BOM": LOG.encode("utf-8-sig"),
    "UTF-16": LOG.encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + LOG).encode("utf-16-be"),
    "gzip": gzip.compress(LOG.encode()),
    "gzip in two members": gzip.compress(LOG[:99].encode()) + gzip.compress(LOG[99:].encode()),
    "gzip without its end": gzip.compress(LOG.encode())[:-8],
    "no final newline": LOG[:-1].encode(),
    "colours": each_line(lambda line: f"\x1b[1;38;5;9m{line[:9]}\x1b[m\x1b[K{line[9:]}\x1b(B"),
    "links": each_line(lambda line: f"\x1b]8;;file:///a\x1b\\{line}\x1b]8;;\x07"),
    "progress bars": each_line(lambda line: f" 10%\r 99%\r\x1b[2K{line}"),
    "timestamps": each_line(lambda line: STAMP + line),
    "Jenkins' times": each_line(lambda line: f"10:00:00  {line}"),
    "GitLab's times": each_line(lambda line: f"2026-01-05T10:00:00.123456Z 01O {line}"),
    "TeamCity": each_line(lambda line: f"[10:00:00]W:\t [Step 1/2] {line}"),
    "gh run view": each_line(lambda line: f"tests (cpu)\tRun ./ci\t{STAMP}^[[1m{line}^[[0m"),
}


class Trickle(io.RawIOBase):
    """Gives one byte at a time, and cannot be sought."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def read(self, size):
        return self.data.read(1)


@pytest.mark.parametrize("form", SAVED)
def test_every_saved_form_gives_the_same_explanation(form):
    clean = explained(LOG)
    assert clean.line == 61
    assert explained(SAVED[form]) == clean
    assert explain_log(Trickle(SAVED[form]), words()) == clean


def test_a_pipe_is_read_to_its_end():
    reader, writer = os.pipe()

    def feed():
        with os.fdopen(writer, "wb") as pipe:
            pipe.write((NOISE * 50 + LOG).encode())

    threading.Thread(target=feed).start()
    with os.fdopen(reader, "rb", buffering=0) as pipe:
        assert explain_log(pipe, words()).line == 60 * 50 + 61


def test_a_failed_test_is_found_in_a_log_with_cr_line_ends(tmp_path):
    log = fail(tmp_path, "python -m pytest", {"test_a.py": "def test_a():\n    assert 1 + 1 == 3\n"})
    with_cr = log.replace("\n", "\r")
    assert explained(with_cr).cause == "`test_a.py::test_a` failed: `assert (1 + 1) == 3`"
    assert explained(with_cr) == explained(log)
    assert explained(f"one\r\ntwo\n{with_cr}three\n") == explained(f"one\ntwo\n{log}three\n")


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_failed_step_is_found_in_any_systems_log_with_cr_line_ends(system):
    log = system(LOG).replace("\r\n", "\n")
    assert explained(log.replace("\n", "\r")).cause == explained(log).cause


def test_a_large_log_with_cr_line_ends_keeps_its_line_numbers():
    assert explained((FILLER + LOG + FILLER).replace("\n", "\r")).line == 25_000 + 61


def test_a_long_progress_bar_is_still_one_line():
    bar = "".join(f"Fetching [{'#' * (percent // 2):50}] {percent}%\r" for percent in range(100))
    assert explained(f"starting\n{bar}done\n{FAULT}\n").line == 3


def test_only_lf_ends_a_line_and_odd_bytes_spoil_nothing_else():
    found = explained(b"a\rb\x0cc\xe2\x80\xa8d\n\xff\xfe\x00\nerror: caf\xe9 is closed\n")
    assert (found.line, found.cause) == (3, "Failed: `error: caf\ufffd is closed`")


def test_an_error_that_a_progress_bar_wrote_over_is_found():
    assert "rows" in explained(f"{NOISE}10%\r{FAULT}\r50%\r100%\n").cause


def test_both_ends_of_a_huge_line_are_kept():
    found = explained(f"ok\nerror: the start {'word ' * 200_000}the end\nok\n")
    assert (found.line, found.excerpt.end) == (2, 3)
    assert "the start" in found.cause
    assert found.cause.endswith("the end`")


@pytest.mark.parametrize(
    "log",
    [
        pytest.param(lambda: FILLER + LOG, id="at the end"),
        pytest.param(lambda: LOG + FILLER, id="at the start"),
        pytest.param(lambda: github(FILLER + LOG), id="in a long step"),
        pytest.param(lambda: job(step("./ci", LOG, 1), step("cat logs", "error: dump\n" * 50_000)), id="before a dump"),
        pytest.param(
            lambda: ("error: poll 1, retrying\n" * 900 + FAULT + "\n") + "error: poll 2, retrying\n" * 60_000,
            id="in a flood",
        ),
    ],
)
def test_a_cause_anywhere_in_a_large_log_keeps_its_line_number(log):
    text = log()
    assert explained(text).line == text.count("\n", 0, text.index(FAULT)) + 1


def test_memory_does_not_grow_with_the_log():
    def peak(megabytes):
        log = io.BytesIO(gzip.compress(b"error " * (megabytes << 20), 1))
        tracemalloc.start()
        explain_log(log, words())
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(4) < peak(1) + (1 << 20)


PIECES = [
    *(
        "\n",
        "\n",
        "\n",
        "\r",
        " ",
        "x",
        "`",
        "\x1b[31m",
        "\x1b",
        "\x00",
        STAMP,
        FAULT,
        "error: ",
        "E   ",
        "  1) ",
        "--> a:1",
    ),
    *("##[group]Run a", "##[endgroup]", "##[error]", "Process completed with exit code 1.", "Post job cleanup."),
    *("ERROR: Job failed", "___ test_a ___", "Traceback (most recent call last):", "1 failing", "Connection refused"),
    *("--- FAIL: a", "[Pipeline] sh", "Killed", "Job succeeded", "Current runner version: "),
]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(PIECES) | st.sampled_from(PIECES).map("{}\n".format), max_size=60).map("".join))
def test_any_log_gives_a_well_formed_explanation(log):
    found = explained(log)
    start, end = found.excerpt.start, found.excerpt.end
    if found.kind == "empty":
        assert (start, end, found.excerpt.text) == (0, 0, "")
        return
    assert 1 <= start <= found.line <= end <= log.count("\n") + log.count("\r") + 1
    assert end - start == found.excerpt.text.count("\n") < 20
    assert found.cause.isprintable()
    assert found.cause.count("`") % 2 == 0
    assert "``" not in found.cause
    assert "\x1b" not in found.excerpt.text
