"""A log gives the same explanation however it was saved or sent."""

import gzip
import io
import os
import threading

import pytest

from checks.explain.explain_log import explain_log
from tests.checks.explain.logs import (
    CI_SYSTEMS,
    NOISE,
    STAMP,
    explain,
    output_of_failure,
    words,
)

ERROR_LINE = "a.cc:2:19: error: ‘rows’ was not declared"
LOG = f"{NOISE}{ERROR_LINE}\n{NOISE}"


def log_with_each_line(change):
    return "".join(f"{change(line)}\n" for line in LOG.splitlines()).encode()


SAVED_FORMS = {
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
    "colours": log_with_each_line(lambda line: f"\x1b[1;38;5;9m{line[:9]}\x1b[m\x1b[K{line[9:]}\x1b(B"),
    "links": log_with_each_line(lambda line: f"\x1b]8;;file:///a\x1b\\{line}\x1b]8;;\x07"),
    "progress bars": log_with_each_line(lambda line: f" 10%\r 99%\r\x1b[2K{line}"),
    "timestamps": log_with_each_line(lambda line: STAMP + line),
    "Jenkins' times": log_with_each_line(lambda line: f"10:00:00  {line}"),
    "GitLab's times": log_with_each_line(lambda line: f"2026-01-05T10:00:00.123456Z 01O {line}"),
    "TeamCity": log_with_each_line(lambda line: f"[10:00:00]W:\t [Step 1/2] {line}"),
    "gh run view": log_with_each_line(lambda line: f"tests (cpu)\tRun ./ci\t{STAMP}^[[1m{line}^[[0m"),
}


class OneByteAtATime(io.RawIOBase):
    """A stream that returns one byte at a time, and cannot seek."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[:1])


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_every_saved_form_gives_the_same_explanation(form):
    clean = explain(LOG)
    assert clean.line == 61
    assert explain(SAVED_FORMS[form]) == clean
    assert explain_log(OneByteAtATime(SAVED_FORMS[form]), words()) == clean


def test_a_pipe_is_read_to_its_end():
    reader, writer = os.pipe()

    def feed():
        with os.fdopen(writer, "wb") as pipe:
            pipe.write((NOISE * 50 + LOG).encode())

    threading.Thread(target=feed).start()
    with os.fdopen(reader, "rb", buffering=0) as pipe:
        assert explain_log(pipe, words()).line == 60 * 50 + 61


def test_a_failed_test_is_found_in_a_log_with_cr_line_ends(tmp_path):
    log = output_of_failure(tmp_path, "python -m pytest", {"test_a.py": "def test_a():\n    assert 1 + 1 == 3\n"})
    with_cr = log.replace("\n", "\r")
    assert explain(with_cr).cause == "`test_a.py::test_a` failed: `assert (1 + 1) == 3`"
    assert explain(with_cr) == explain(log)
    assert explain(f"one\r\ntwo\n{with_cr}three\n") == explain(f"one\ntwo\n{log}three\n")


@pytest.mark.parametrize("system", CI_SYSTEMS)
def test_the_failed_step_is_found_in_any_systems_log_with_cr_line_ends(system):
    log = system(LOG).replace("\r\n", "\n")
    assert explain(log.replace("\n", "\r")).cause == explain(log).cause


def test_a_long_progress_bar_is_still_one_line():
    bar = "".join(f"Fetching [{'#' * (percent // 2):50}] {percent}%\r" for percent in range(100))
    assert explain(f"starting\n{bar}done\n{ERROR_LINE}\n").line == 3


def test_only_lf_ends_a_line_and_invalid_bytes_affect_no_other_text():
    found = explain(b"a\rb\x0cc\xe2\x80\xa8d\n\xff\xfe\x00\nerror: caf\xe9 is closed\n")
    assert (found.line, found.cause) == (3, "Failed: `error: caf\ufffd is closed`")


def test_an_error_that_a_progress_bar_wrote_over_is_found():
    assert "rows" in explain(f"{NOISE}10%\r{ERROR_LINE}\r50%\r100%\n").cause


def test_both_ends_of_a_huge_line_are_kept():
    found = explain(f"ok\nerror: the start {'word ' * 200_000}the end\nok\n")
    assert (found.line, found.excerpt.end) == (2, 3)
    assert "the start" in found.cause
    assert found.cause.endswith("the end`")
