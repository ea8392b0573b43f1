"""Times commands as a user meets them: a fresh process each, start-up included."""

import compileall
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

BIN = Path(sys.executable).parent
_GIT = ("git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com", "-c", "commit.gpgSign=false")


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def once(command: Sequence[object], folder: Path) -> Cost:
    started = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if (code := os.waitstatus_to_exitcode(status)) not in (0, 1):
        raise SystemExit(f"{command} could not run in {folder}: exit {code}")
    return Cost(time.perf_counter() - started, usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10)))


def median(command: Sequence[object], folder: Path, runs: int) -> Cost:
    costs = [once(command, folder) for _ in range(runs)]
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))


def compile_checks() -> None:
    """As pip does on installing. An editable install may have no bytecode, and be forbidden to write any."""
    compileall.compile_dir(Path(__file__).parents[2] / "checks", quiet=1)


def git(folder: Path, *args: object) -> None:
    subprocess.run([*_GIT, *map(str, args)], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def row(what: str, figure: str, goal: str, met: bool) -> bool:
    print(f"{what:<58}{figure:>22}   goal {goal:<14}{'met' if met else 'MISSED'}", flush=True)
    return met
