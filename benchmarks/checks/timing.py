"""Times commands as a user meets them: a fresh process each, start-up included."""

import compileall
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
START_UP_SECONDS = 1
"""Where `checks` is compared with plain pytest, pytest's time counts this much more, for our start-up."""
_MEMORY_SAMPLE_SECONDS = 0.2
_GIT = ("git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com", "-c", "commit.gpgSign=false")


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def once(command: Sequence[object], folder: Path) -> Cost:
    started = time.perf_counter()
    process = _start(command, folder)
    _, status, usage = os.wait4(process.pid, 0)
    _require_verdict(os.waitstatus_to_exitcode(status), command, folder)
    return Cost(time.perf_counter() - started, usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10)))


def once_with_children(command: Sequence[object], folder: Path) -> Cost:
    """Like `once`, but the memory is the highest sum over the command and its descendants, from samples."""
    started = time.perf_counter()
    process = _start(command, folder)
    peak_bytes = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            root = psutil.Process(process.pid)
            tree = [root, *root.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in tree))
        with suppress(subprocess.TimeoutExpired):
            process.wait(_MEMORY_SAMPLE_SECONDS)
    _require_verdict(process.returncode, command, folder)
    return Cost(time.perf_counter() - started, peak_bytes / 1024**2)


def _start(command: Sequence[object], folder: Path) -> subprocess.Popen[bytes]:
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # Python writes bytecode on a user's machine
    arguments = list(map(str, command))
    return subprocess.Popen(arguments, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _require_verdict(exit_code: int, command: Sequence[object], folder: Path) -> None:
    if exit_code not in (0, 1):
        raise SystemExit(f"{command} could not run in {folder}: exit {exit_code}")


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
