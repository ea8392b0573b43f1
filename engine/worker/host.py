"""Finds the cores and memory that this process may use, given its CPU affinity and its cgroup limits."""

import os
from pathlib import Path

import psutil

from engine.worker.topology import read_topology

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Returns a number of physical cores. A second thread on a core adds no memory bandwidth and no multipliers."""
    limits = [sum(node.num_cores for node in read_topology())]
    for folder in _cgroup_folders("cpu"):
        # cgroup v2 has the quota and the period in one file, and v1 in two. With no limit, the quota is "max" or -1.
        numbers = _read_numbers(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if len(numbers) == 2:
            quota, period = numbers
            limits.append(max(quota // period, 1))
    return min(limits)


def usable_memory() -> int:
    """Returns a number of bytes. A cgroup's file cache can be dropped, so only this process counts against a limit."""
    resident_bytes = psutil.Process().memory_info().rss
    available: int = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory"):
        for limit in _read_numbers(folder / "memory.max", folder / "memory.limit_in_bytes"):
            available = min(available, max(limit - resident_bytes, 0))
    return available


def _cgroup_folders(controller: str) -> list[Path]:
    """Returns the folders of this process's cgroup and of its ancestors. In a container, only the root may exist."""
    folders = []
    for line in _read_if_readable(CGROUP_MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2 has one hierarchy for all controllers
            root = CGROUP_ROOT
        elif controller in controllers.split(","):
            root = CGROUP_ROOT / controller
        else:
            continue
        cgroup = Path(path.lstrip("/"))
        folders += [root / folder for folder in (cgroup, *cgroup.parents)]
    return folders


def _read_numbers(*files: Path) -> list[int]:
    """Returns the non-negative integers in those of `files` that can be read."""
    numbers = []
    for file in files:
        numbers += [int(word) for word in _read_if_readable(file).split() if word.isdigit()]
    return numbers


def _read_if_readable(file: Path) -> str:
    return os.fsdecode(file.read_bytes()) if os.access(file, os.R_OK) else ""
