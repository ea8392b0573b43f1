"""Tests the thread pool with 64 threads under ThreadSanitizer, and the binding of its threads to NUMA nodes."""

import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from engine import LLM
from engine.backends.cpu import build
from engine.backends.cpu.abi import STORAGE, structs
from engine.backends.cpu.context import NativeContext
from engine.program.backend import NodeThreads
from engine.worker.topology import NumaNode
from tests.engine.api_helpers import complete, greedy
from tests.engine.checkpoints import PROMPT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's futexes and CPU affinity")

SCENARIOS = [
    "every_task_runs_once",
    "all_sleeping_workers_wake_and_start_on_their_own_share",
    "loops_may_start_while_workers_fall_asleep",
    "the_caller_finishes_a_loop_if_no_worker_gets_to_run",
    "a_worker_steals_within_its_node_first",
    "the_pool_stops_whatever_its_workers_are_doing",
    "a_grid_gives_each_node_the_same_columns_in_every_row",
    "only_loops_with_too_few_tasks_are_cut_finer",
]
ABSENT_NODE = 1000


@pytest.fixture(scope="module", params=[[], ["-DPORTABLE_EVENT_COUNT"]], ids=["futex", "condition variable"])
def scenario_program(request, tmp_path_factory):
    program = tmp_path_factory.mktemp("thread_pool") / "scenarios"
    source = Path(__file__).with_name("thread_pool_scenarios.cpp")
    flags = [*build.FLAGS, "-O1", "-g1", "-fsanitize=thread", *request.param, f"-I{build.SOURCES}"]
    subprocess.run([*build.compiler(), *flags, source, "-o", program], check=True)
    return program


@pytest.mark.full
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_64_threads_under_thread_sanitizer(scenario_program, scenario):
    # Older sanitizers cannot start in the address space that newer kernels randomise.
    command = ["setarch", "--addr-no-randomize", scenario_program, scenario]
    env = os.environ | {"TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr[:6000]


def thread_ids():
    return {int(task.name) for task in Path("/proc/self/task").iterdir()}


def test_each_worker_is_bound_to_the_cpus_of_its_node():
    cpus = sorted(os.sched_getaffinity(0))
    first, last = cpus[0], cpus[-1]
    earlier_threads = thread_ids()
    with closing(NativeContext(5, [NodeThreads(2, (first,), 0), NodeThreads(3, (last,), 1)])):
        workers = thread_ids() - earlier_threads
        expected = [[first], [last], [last], [last]]  # the first node's other thread is the caller

        def affinities():
            return sorted(sorted(os.sched_getaffinity(worker)) for worker in workers)

        deadline = time.monotonic() + 30
        while affinities() != expected and time.monotonic() < deadline:
            time.sleep(0.01)
        assert affinities() == expected


def test_placing_a_mapped_matrix_keeps_its_bytes(tmp_path):
    """The file is read-only, the matrix starts and ends within a page, and one of the nodes does not exist."""
    values = np.random.default_rng(0).standard_normal(1024 * 1024 + 1, np.float32)
    values.tofile(tmp_path / "matrix")
    mapped = np.memmap(tmp_path / "matrix", np.float32, "r")
    matrix = structs.PackedMatrix(data=mapped[1:].ctypes.data, storage=STORAGE["float32"], rows=1024, columns=1024)
    with closing(NativeContext(2, [NodeThreads(1, (), 0), NodeThreads(1, (), ABSENT_NODE)])) as context:
        assert context.library.engine_packed_bytes(matrix) == mapped[1:].nbytes
        context.library.engine_place_matrix(context.handle, matrix)
    assert np.array_equal(mapped, values)


def test_two_nodes_give_the_same_logprobs_and_leave_the_callers_affinity_alone(checkpoint, monkeypatch):
    params = greedy(6, logprobs=3)
    with LLM(checkpoint(), backend="cpu", threads=1) as llm:
        expected = complete(llm, PROMPT, params)
    cpus = os.sched_getaffinity(0)
    nodes = [NumaNode(0, (min(cpus),), num_cores=9), NumaNode(ABSENT_NODE, (max(cpus),), num_cores=9)]
    monkeypatch.setattr("engine.worker.model_runner.read_topology", lambda: nodes)
    with LLM(checkpoint(), backend="cpu", threads=18) as llm:
        assert [share.num_threads for share in llm._engine.backend._config.thread_placement] == [9, 9]
        assert complete(llm, PROMPT, params) == expected
    assert os.sched_getaffinity(0) == cpus
