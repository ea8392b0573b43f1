"""Tests the native all-reduce and gather. Each rank is a thread of this process."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from engine.backends.cpu.abi import STEP_STATUS, structs
from engine.backends.cpu.collectives import connect_ranks
from engine.program.backend import Rendezvous
from tests.engine.backends.cpu.harness import OpRunner, address, normal

RANDOM = np.random.default_rng(0)
# These are large enough to need several rounds through shared memory.
TERMS = normal(RANDOM, 3, 4, 20_001)
LOGIT_SHARDS = [normal(RANDOM, 4, width) for width in (32_769, 32_768, 5)]


def run_rank(rendezvous, listener, steps):
    total = np.empty_like(TERMS[0])
    starts = np.cumsum([0, *(shard.shape[1] for shard in LOGIT_SHARDS)], dtype=np.int32)
    gathered = np.empty((len(total), starts[-1]), np.float32)
    tokens = np.zeros(len(total), np.int32)
    chunk = structs.Chunk(address(tokens), None, 0, len(total), len(total))
    with closing(OpRunner(1)) as runner, connect_ranks(runner, rendezvous, None if rendezvous.rank else listener):
        runner.add_op(structs.AllReduce(address(total), address(TERMS[rendezvous.rank]), total.shape[1], 0))
        runner.add_op(structs.GatherLogits(address(gathered), address(LOGIT_SHARDS[rendezvous.rank]), address(starts)))
        statuses = {runner.run([chunk])[0] for _ in range(steps)}
    return statuses, total, gathered


def run_three_ranks(shared_file, steps):
    """Runs each rank for its number of steps, after a client with the wrong key has connected to the first rank."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(3) as pool:
        with socket.create_connection(listener.getsockname()) as client_without_key:
            client_without_key.sendall(b"bad" + bytes([0, 0, 0, 1]))
        all_rendezvous = [Rendezvous(rank, 3, *listener.getsockname(), b"key", shared_file) for rank in range(3)]
        return list(pool.map(run_rank, all_rendezvous, [listener] * 3, steps))


@pytest.mark.parametrize("transport", ["memory", "sockets"])
def test_all_reduce_sums_in_rank_order_and_the_first_rank_gathers_the_logits(kernels, tmp_path, transport):
    with (tmp_path / "memory").open("w+b") as file:
        results = run_three_ranks(file.fileno() if transport == "memory" else None, [5, 5, 5])
    for statuses, total, _ in results:
        assert statuses == {STEP_STATUS["done"]} and np.array_equal(total, TERMS[0] + TERMS[1] + TERMS[2])
    assert np.array_equal(results[0][2], np.hstack(LOGIT_SHARDS))


def test_a_rank_that_disconnects_fails_the_steps_of_the_others(kernels):
    first, second, _ = run_three_ranks(None, [1, 1, 0])
    assert first[0] == second[0] == {STEP_STATUS["connection_lost"]}
