"""The cores and memory that this process may use, within its affinity and its container's or service's limits."""

import os
from pathlib import Path

import psutil

CGROUP, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Physical ones: a second thread on a core adds no memory bandwidth and no multipliers."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [allowed, psutil.cpu_count(logical=False) or allowed]
    for group in _groups("cpu"):
        quota = _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:  # with no limit, only the period is a number
            limits.append(max(quota[0] // quota[1], 1))
    return min(limits)


def usable_memory() -> int:
    """In bytes. A group's file cache can be dropped, so only this process counts against its limit."""
    files = (group / name for group in _groups("memory") for name in ("memory.max", "memory.limit_in_bytes"))
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(max(limit - used, 0) for limit in _numbers(*files))])


def _groups(controller: str) -> list[Path]:
    """The folders of this process's cgroup, and of all above it. In a container only the topmost may exist."""
    groups = []
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            top, own = CGROUP / controller if controllers else CGROUP, Path(path.lstrip("/"))
            groups += [top / folder for folder in (own, *own.parents)]
    return groups


def _numbers(*files: Path) -> list[int]:
    return [int(word) for file in files for word in _read(file).split() if word.isdigit()]


def _read(file: Path) -> str:
    return os.fsdecode(file.read_bytes()) if os.access(file, os.R_OK) else ""
