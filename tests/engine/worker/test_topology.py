"""Tests the default number of threads and their placement, on sysfs trees that describe larger machines."""

import pytest

from engine.program.backend import NodeThreads
from engine.worker.host import usable_cores
from engine.worker.thread_placement import place_threads
from engine.worker.topology import NumaNode, read_topology


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Returns a function that describes 64 cores, numbered as Linux does on x86: CPU i + 64 is the sibling of CPU i."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    def describe(num_nodes, allowed_cpus=range(128)):
        for cpu in range(128):
            write(f"cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 64},{cpu % 64 + 64}")
        for node in range(num_nodes):
            first, last = node * 64 // num_nodes, (node + 1) * 64 // num_nodes - 1
            write(f"node/node{node}/cpulist", f"{first}-{last},{first + 64}-{last + 64}")
        monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed_cpus), raising=False)
        return write

    monkeypatch.setattr("engine.worker.topology.SYSFS_ROOT", tmp_path)
    monkeypatch.setattr("engine.worker.host.CGROUP_ROOT", tmp_path / "cgroup")
    monkeypatch.setattr("engine.worker.host.CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    return describe


def threads_by_node(num_threads, local_rank=0, ranks_on_host=1):
    shares = place_threads(read_topology(), num_threads, local_rank, ranks_on_host)
    return {share.node: share.num_threads for share in shares}


@pytest.mark.parametrize(
    ("cpuset", "cores"),
    [(range(128), 64), ([0, 1, 64, 65], 2), ([0, 1, 2, 3], 4), ([64, 65, 1], 2)],
    ids=["whole machine", "two cores with siblings", "four cores without", "second siblings"],
)
def test_smt_siblings_count_as_one_core(machine, cpuset, cores):
    machine(2, cpuset)
    assert usable_cores() == cores


def test_a_cgroup_quota_limits_the_threads_which_then_stay_unbound(machine):
    write = machine(2)
    write("membership", "0::/")
    write("cgroup/cpu.max", "800000 100000")
    assert usable_cores() == 8
    assert threads_by_node(8) == {}


def test_nodes_without_a_usable_cpu_are_left_out(machine):
    write = machine(16, [8, 72, 40, 41])
    write("node/node16/cpulist", "")  # it has only memory
    assert read_topology() == [NumaNode(2, (8, 72), num_cores=1), NumaNode(10, (40, 41), num_cores=2)]


def test_a_kernel_without_numa_has_one_node(machine):
    machine(0, [0, 1, 64])
    assert read_topology() == [NumaNode(0, (0, 1, 64), num_cores=2)]


def test_a_garbled_sysfs_falls_back_to_the_hosts_number_of_cores(machine, monkeypatch):
    write = machine(2, range(8))
    write("node/node0/cpulist", "unknown")
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 6)
    assert read_topology() == [NumaNode(0, tuple(range(8)), num_cores=6)]


def test_threads_on_a_single_node_are_not_bound(machine):
    machine(1)
    assert threads_by_node(64) == threads_by_node(32, 1, 2) == {}


def test_one_rank_spreads_over_the_nodes_in_proportion_to_their_usable_cores(machine):
    machine(2)
    assert place_threads(read_topology(), 64, 0, 1) == (
        NodeThreads(32, (*range(32), *range(64, 96)), node=0),
        NodeThreads(32, (*range(32, 64), *range(96, 128)), node=1),
    )
    machine(2, range(8, 40))
    assert threads_by_node(32) == {0: 24, 1: 8}
    assert threads_by_node(101) == {0: 75, 1: 26}


@pytest.mark.parametrize(
    ("num_nodes", "expected"),
    [
        (2, [{0: 32}, {1: 32}]),
        (2, [{0: 16}, {0: 16}, {1: 16}, {1: 16}]),
        (4, [{0: 16, 1: 16}, {2: 16, 3: 16}]),
        (2, [{0: 21}, {0: 11, 1: 10}, {1: 21}]),
    ],
)
def test_ranks_take_separate_nodes(machine, num_nodes, expected):
    machine(num_nodes)
    num_ranks = len(expected)
    assert [threads_by_node(64 // num_ranks, rank, num_ranks) for rank in range(num_ranks)] == expected


def test_a_rank_with_few_threads_may_use_any_of_its_nodes(machine):
    machine(4, range(64))
    assert place_threads(read_topology(), 2, 1, 2) == (NodeThreads(2, tuple(range(32, 64)), node=None),)


def test_more_ranks_than_cores_all_get_a_node(machine):
    machine(2, [0, 32])
    assert [threads_by_node(1, rank, 4) for rank in range(4)] == [{0: 1}, {0: 1}, {1: 1}, {1: 1}]
