"""What this machine can do at best, as limits.cpp measures it."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from harness import output

from engine.backends.cpu import build


class Limits(NamedTuple):
    gb_per_s: float  # of reads, kept up for half a second
    peak_gb_per_s: float
    float_gop_per_s: float  # in bf16 where the CPU multiplies it, and otherwise in float32
    byte_gop_per_s: float


@contextmanager
def gauge(threads: int) -> Iterator[Callable[[], Limits]]:
    """Each reading takes a few seconds. On a shared host, take it next to the speed that it is compared with."""
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), Path(__file__).with_suffix(".cpp")
        output(*build.compiler(), *build.FLAGS, *build.cpu_flags("native"), f"-I{build.SOURCES}", source, "-o", program)
        yield lambda: Limits(**json.loads(output(program, threads)))
