"""Reads from Linux's sysfs which cores and NUMA nodes the CPUs that this process may use belong to."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil

SYSFS_ROOT = Path("/sys/devices/system")


@dataclass(frozen=True)
class NumaNode:
    """The part of a NUMA node that this process may use, given its CPU affinity and its cpuset."""

    id: int
    cpus: tuple[int, ...]  # logical CPUs, which include SMT siblings
    num_cores: int  # the physical cores that those CPUs are on


def read_topology() -> list[NumaNode]:
    """Returns the nodes that have a usable CPU, in order. A host that does not describe its nodes counts as one."""
    allowed_cpus = _allowed_cpus()
    try:
        cpus_by_node = _read_nodes(allowed_cpus)
        return [NumaNode(node, tuple(sorted(cpus)), _count_cores(cpus)) for node, cpus in sorted(cpus_by_node.items())]
    except (OSError, ValueError):  # macOS has no sysfs, and a sandbox may hide or garble it
        num_cores = min(len(allowed_cpus), psutil.cpu_count(logical=False) or len(allowed_cpus))
        return [NumaNode(0, tuple(sorted(allowed_cpus)), num_cores)]


def _allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        return set(os.sched_getaffinity(0))
    return set(range(os.cpu_count() or 1))


def _read_nodes(allowed_cpus: set[int]) -> dict[int, set[int]]:
    """Returns the allowed CPUs of each node that has any."""
    cpus_by_node = {}
    for folder in SYSFS_ROOT.glob("node/node[0-9]*"):
        cpus = _read_cpu_list(folder / "cpulist") & allowed_cpus
        if cpus:
            cpus_by_node[int(folder.name.removeprefix("node"))] = cpus
    if sum(map(len, cpus_by_node.values())) != len(allowed_cpus):  # the kernel was built without NUMA, for example
        return {0: allowed_cpus}
    return cpus_by_node


def _count_cores(cpus: set[int]) -> int:
    """Counts physical cores. The lowest of a CPU's SMT siblings stands for its core."""
    return len({min(_read_cpu_list(SYSFS_ROOT / f"cpu/cpu{cpu}/topology/thread_siblings_list")) for cpu in cpus})


def _read_cpu_list(file: Path) -> set[int]:
    """Reads a list such as "0-3,8,10-11". That of a node with only memory is empty."""
    cpus: set[int] = set()
    for item in file.read_text().replace(",", " ").split():
        first, _, last = item.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus
