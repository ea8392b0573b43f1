"""`checks explain` on 100 MB logs of several shapes. Where a shape has a cause in it, that must be found too."""

import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from timing import BIN, median, row

SIZE, SECONDS, MEGABYTES = 100_000_000, 5, 200
CAUSE = b"src/cache.cc:41:9: error: 'rows' was not declared in this scope"
STAMP = b"2026-01-05T10:00:00.0000000Z "
RANDOM = random.Random(0)


def word() -> bytes:
    return bytes(RANDOM.choices(b"abcdefghijklmnopqrstuvwxyz", k=8))


def lines(make: Callable[[int], bytes]) -> Iterator[bytes]:
    return (b"".join(make(start + each) + b"\n" for each in range(1000)) for start in count(0, 1000))


def tests(number: int) -> bytes:
    return STAMP + b"tests/test_%s.py::test_error_path[%d] \x1b[32mPASSED\x1b[0m [ 50%%]" % (word(), number)


# Each shape: its filler, and how far into it the cause stands.
SHAPES: dict[str, tuple[Callable[[], Iterator[bytes]], float | None]] = {
    "coloured test output, the cause last": (lambda: lines(tests), 1),
    "coloured test output, the cause in the middle": (lambda: lines(tests), 0.5),
    "one harmless error on every line, the cause early": (
        lambda: lines(lambda n: b"error: poll %d, retrying" % n),
        0.1,
    ),
    "a different error on every line": (
        lambda: lines(lambda n: b"%s.c:%d:1: error: fatal %s" % (word(), n, word())),
        None,
    ),
    "a failed test on every line": (
        lambda: lines(lambda n: b"____ test_%s ____\nE   connection refused" % word()),
        None,
    ),
    "lines of 2 kB, full of errors": (lambda: lines(lambda n: (b"Error: %s failed: a.b:1: " % word()) * 70), None),
    "lines of one letter": (lambda: (b"x\n" * 50_000 for _ in count()), 0.5),
    "blank lines": (lambda: (b"\n" * 100_000 for _ in count()), 1),
    "one line": (lambda: (b"error " * 10_000 for _ in count()), None),
    "one progress bar": (lambda: (b"\r%d%% [====>   ]" % n * 5000 for n in count()), 1),
    "random bytes": (lambda: (RANDOM.randbytes(100_000) for _ in count()), 1),
}


def write(path: Path, filler: Iterator[bytes], share: float | None) -> None:
    with path.open("wb") as file:
        for end, then in ((SIZE, b""),) if share is None else ((SIZE * share, b"\n" + CAUSE + b"\n"), (SIZE, b"")):
            while file.tell() < end:
                file.write(next(filler))
            file.write(then)


def main() -> bool:
    met = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for shape, (filler, share) in SHAPES.items():
            if sys.argv[1:] and not any(wanted in shape for wanted in sys.argv[1:]):
                continue
            write(folder / "job.log", filler(), share)
            cost = median([BIN / "checks", "explain", "job.log", "--output", "out.json"], folder, 3)
            found = share is None or CAUSE.decode() in json.loads((folder / "out.json").read_bytes())["excerpt"]["text"]
            figure = f"{cost.seconds:.1f} s, {cost.megabytes:.0f} MB" + ("" if found else ", not found")
            goal = f"{SECONDS} s, {MEGABYTES} MB"
            met.append(row(shape, figure, goal, found and cost.seconds < SECONDS and cost.megabytes < MEGABYTES))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
