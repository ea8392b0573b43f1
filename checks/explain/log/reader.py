"""Turns the bytes of a CI job's log into `LogLine`s."""

from collections.abc import Callable, Sequence
from typing import BinaryIO

from checks.explain.log.ci_systems import parse_lines
from checks.explain.log.large_log import select_lines
from checks.explain.log.stream import read_chunks
from checks.explain.log_line import LogLine


def read_log(log: BinaryIO, keywords: Sequence[bytes], weigh: Callable[[LogLine], float]) -> list[LogLine]:
    """Return every line of a log of ordinary size. Of a large log, return its end and a few earlier passages.

    The passages are those around the lines that contain one of the `keywords` and get the highest value from `weigh`.
    """

    def weigh_raw_line(raw: bytes) -> float:
        (line,) = parse_lines([(0, raw)])
        return weigh(line)

    raw_lines = select_lines(read_chunks(log), keywords, weigh_raw_line)
    return list(parse_lines(raw_lines))
