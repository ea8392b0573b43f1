"""Measures this machine's memory bandwidth and arithmetic throughput, by building and running limits.cpp."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from harness import command_output

from engine.backends.cpu import build


class Limits(NamedTuple):
    gb_per_s: float  # the read bandwidth that is sustained for half a second
    peak_gb_per_s: float
    float_gop_per_s: float  # in bf16 where the CPU multiplies it, and otherwise in float32
    byte_gop_per_s: float  # with 8-bit integers


@contextmanager
def limits_probe(threads: int) -> Iterator[Callable[[], Limits]]:
    """Yields a function that measures the limits, which takes a few seconds.

    On a shared host, call it right before or after measuring the speed that is compared with the limits.
    """
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "limits")
        source = Path(__file__).with_suffix(".cpp")
        flags = [*build.FLAGS, *build.cpu_flags("native"), f"-I{build.SOURCES}"]
        command_output(*build.compiler(), *flags, source, "-o", program)
        yield lambda: Limits(**json.loads(command_output(program, threads)))
