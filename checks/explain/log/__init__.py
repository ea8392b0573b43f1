"""Reads a CI job's log, of any size and from any system."""

from collections.abc import Callable, Sequence
from typing import BinaryIO

from checks.explain.log.ci_systems import undressed
from checks.explain.log.large_log import sift
from checks.explain.log.stream import blocks
from checks.explain.log_line import LogLine


def read_log(log: BinaryIO, stems: Sequence[bytes], weigh: Callable[[LogLine], float]) -> list[LogLine]:
    """Every line of a usual log. Of a large one, its end, and the passages that hold a stem and weigh most."""
    return list(undressed(sift(blocks(log), stems, lambda raw: weigh(next(undressed([(0, raw)]))))))
