"""The cores and memory that this process may use, within its affinity and its container's limits."""

import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = CGROUP) -> int:
    """Physical ones: a second thread on a core adds no memory bandwidth and no multipliers."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [allowed, psutil.cpu_count(logical=False) or allowed]
    quota = _numbers(cgroup / "cpu.max") or _numbers(cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us")
    if len(quota) == 2:  # with no limit, only the period is a number
        limits.append(max(quota[0] // quota[1], 1))
    return min(limits)


def usable_memory(cgroup: Path = CGROUP) -> int:
    """In bytes. A container's file cache can be dropped, so only this process counts against its limit."""
    limits = _numbers(cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(max(limit - used, 0) for limit in limits)])


def _numbers(*files: Path) -> list[int]:
    return [
        int(word) for file in files if os.access(file, os.R_OK) for word in file.read_text().split() if word.isdigit()
    ]
