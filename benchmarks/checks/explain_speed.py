"""Times `checks explain` on 100 MB logs of several shapes. If a log contains a cause, the command must also find it.

    python benchmarks/checks/explain_speed.py [WORD...]

With arguments, only the shapes whose name contains one of the words are run.
"""

import json
import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from timing import BIN, median, row

LOG_BYTES = 100_000_000
GOAL_SECONDS = 5
GOAL_MEGABYTES = 200
RUNS = 3

CAUSE = b"src/cache.cc:41:9: error: 'rows' was not declared in this scope"
TIMESTAMP = b"2026-01-05T10:00:00.0000000Z "
RANDOM = random.Random(0)


@dataclass(frozen=True)
class LogShape:
    name: str
    make_piece: Callable[[int], bytes]
    """Returns the Nth piece of the text that fills the log."""
    cause_position: float | None = None
    """Where the cause is, from 0 for the start of the log to 1 for its end. None if the log has no single cause."""


def random_word() -> bytes:
    return bytes(RANDOM.choices(b"abcdefghijklmnopqrstuvwxyz", k=8))


def passed_test(n: int) -> bytes:
    return TIMESTAMP + b"tests/test_%s.py::test_error_path[%d] \x1b[32mPASSED\x1b[0m [ 50%%]\n" % (random_word(), n)


def compiler_error(n: int) -> bytes:
    return b"%s.c:%d:1: error: fatal %s\n" % (random_word(), n, random_word())


SHAPES = [
    LogShape("coloured test output, the cause last", passed_test, 1),
    LogShape("coloured test output, the cause in the middle", passed_test, 0.5),
    LogShape("one harmless error on every line, the cause early", lambda n: b"error: poll %d, retrying\n" % n, 0.1),
    LogShape("a different error on every line", compiler_error),
    LogShape("a failed test on every line", lambda n: b"____ test_%s ____\nE   connection refused\n" % random_word()),
    LogShape("lines of 2 kB, full of errors", lambda n: (b"Error: %s failed: a.b:1: " % random_word()) * 70 + b"\n"),
    LogShape("lines of one letter", lambda n: b"x\n" * 50_000, 0.5),
    LogShape("blank lines", lambda n: b"\n" * 100_000, 1),
    LogShape("one line", lambda n: b"error " * 10_000),
    LogShape("one progress bar", lambda n: b"\r%d%% [====>   ]" % n * 5000, 1),
    LogShape("random bytes", lambda n: RANDOM.randbytes(100_000), 1),
]


def write_log(path: Path, shape: LogShape) -> None:
    pieces = map(shape.make_piece, count())
    size = 0
    with path.open("wb") as file:
        if shape.cause_position is not None:
            while size < LOG_BYTES * shape.cause_position:
                size += file.write(next(pieces))
            size += file.write(b"\n" + CAUSE + b"\n")
        while size < LOG_BYTES:
            size += file.write(next(pieces))


def measure(shape: LogShape, folder: Path) -> bool:
    """Print the result for one shape, and return whether it meets the goal."""
    write_log(folder / "job.log", shape)
    cost = median([BIN / "checks", "explain", "job.log", "--output", "out.json"], folder, RUNS)
    excerpt = json.loads((folder / "out.json").read_bytes())["excerpt"]["text"]
    missed_cause = shape.cause_position is not None and CAUSE.decode() not in excerpt

    figure = f"{cost.seconds:.1f} s, {cost.megabytes:.0f} MB"
    if missed_cause:
        figure += ", not found"
    is_met = not missed_cause and cost.seconds < GOAL_SECONDS and cost.megabytes < GOAL_MEGABYTES
    return row(shape.name, figure, f"{GOAL_SECONDS} s, {GOAL_MEGABYTES} MB", is_met)


def main() -> bool:
    """Return whether every shape meets the goal."""
    wanted_words = sys.argv[1:]
    shapes = SHAPES
    if wanted_words:
        shapes = [shape for shape in SHAPES if any(word in shape.name for word in wanted_words)]
    with tempfile.TemporaryDirectory() as folder:
        results = [measure(shape, Path(folder)) for shape in shapes]
    return all(results)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
