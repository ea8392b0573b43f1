"""Reads a CI job's log, of any size and from any system."""

from collections.abc import Callable, Sequence
from typing import BinaryIO

from checks.model.joblog import LogLine
from checks.sources.joblog.runners import undressed
from checks.sources.joblog.sieve import sift
from checks.sources.joblog.stream import blocks


def read_log(log: BinaryIO, stems: Sequence[bytes], weigh: Callable[[LogLine], float]) -> list[LogLine]:
    """Every line of a usual log. Of a large one, its end, and the passages that hold a stem and weigh most."""
    return list(undressed(sift(blocks(log), stems, lambda raw: weigh(next(undressed([(0, raw)]))))))
