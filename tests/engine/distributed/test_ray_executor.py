"""Ranks placed by Ray, on a real cluster of two nodes on this host."""

import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from engine import LLM, EngineError
from engine.config.errors import BackendFailure
from tests.engine.api_helpers import complete, edit_json, gone, greedy, prompt_logprobs
from tests.engine.checkpoints import PROMPT

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[3]
RAY = {"distributed_executor_backend": "ray", "tensor_parallel_size": 2, "threads": 1, "dtype": "float32"}


@pytest.fixture(scope="module")
def ray():
    """On loopback alone, and without Ray's API server, which calls cloud metadata and statistics services."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray then takes loopback as a node's address
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("PYTHONPATH", str(ROOT))
        ray = pytest.importorskip("ray")
        from ray.cluster_utils import Cluster

        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=2, object_store_memory=10**8, node_ip_address="127.0.0.1")
            patch.setenv("RAY_ADDRESS", cluster.address)
            yield ray
        finally:
            ray.shutdown()
            cluster.shutdown()


def actors():
    return [child for child in psutil.Process().children(recursive=True) if child.name().startswith("ray::_Actor")]


@pytest.mark.parametrize(
    ("backend", "name", "ranks"), [("cpu", "deepseek", 3), ("cpu", "afmoe", 2), ("paddle", "glm", 2)]
)
def test_ranks_on_two_nodes_give_the_bits_of_ranks_on_one_host(ray, checkpoint, backend, name, ranks):
    options = RAY | {"backend": backend, "tensor_parallel_size": ranks}
    with LLM(checkpoint(name), **options) as llm:
        found, placed = prompt_logprobs(llm, PROMPT), actors()
        assert len(placed) == ranks and len({actor.ppid() for actor in placed}) == 2  # under both nodes' raylets
    assert gone(placed)
    with LLM(checkpoint(name), **options | {"distributed_executor_backend": "mp"}) as llm:
        assert np.array_equal(prompt_logprobs(llm, PROMPT), found)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_fails_the_request_and_takes_the_others(ray, folder, victim):
    edit_json(folder / "config.json", max_position_embeddings=2**18)
    with LLM(folder, **RAY) as llm:
        placed, began = actors(), time.monotonic()
        threading.Timer(0.3, placed[victim].kill).start()
        with pytest.raises(BackendFailure, match=rf"(?s)rank \d was lost: .*{placed[victim].pid}"):
            complete(llm, [5], greedy(None))
        assert time.monotonic() - began < 10 and gone(placed)


def test_a_rank_that_fails_at_start_gives_its_own_error(ray, folder):
    (folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(EngineError, match=r"rank \d: .* is truncated"):
        LLM(folder, **RAY)
    assert gone(actors())


def test_killing_the_parent_ends_the_ranks(ray, folder):
    edit_json(folder / "config.json", max_position_embeddings=2**18)
    flags = "--tensor-parallel-size=2", "--distributed-executor-backend=ray", "--ignore-eos"
    command = [sys.executable, "-c", "from engine.cli import main; main()", "generate", folder, "x", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        try:
            assert parent.stdout.read(1)
            placed = actors()
        finally:
            parent.kill()
    assert len(placed) == 2 and gone(placed, 15)


def test_more_ranks_than_the_cluster_has_room_for_are_refused(ray, checkpoint, monkeypatch):
    monkeypatch.setattr("engine.distributed.ray_executor.PLACEMENT_SECONDS", 1)
    with pytest.raises(EngineError, match=r"no room for 5 ranks .* \{'CPU': 4.0\} is free"):
        LLM(checkpoint(), **RAY | {"tensor_parallel_size": 5})
