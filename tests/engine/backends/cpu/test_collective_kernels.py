"""The native sum and gather across ranks, with each rank a thread of this process."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from engine.backends.cpu import peers
from engine.backends.cpu.abi import OUTCOME, structs
from engine.program.backend import Rendezvous
from tests.engine.backends.cpu.test_kernels import Bench, address, normal

RANDOM = np.random.default_rng(0)
# Each takes several rounds through the shared memory.
TERMS, SHARES = normal(RANDOM, 3, 4, 20_001), [normal(RANDOM, 4, width) for width in (32_769, 32_768, 5)]


def one_rank(rendezvous, listener, steps):
    total, starts = np.empty_like(TERMS[0]), np.cumsum([0, *(share.shape[1] for share in SHARES)], dtype=np.int32)
    gathered, tokens = np.empty((len(total), starts[-1]), np.float32), np.zeros(len(total), np.int32)
    chunk = structs.Chunk(address(tokens), None, 0, len(total), len(total))
    with closing(Bench(1)) as bench, peers.join(bench, rendezvous, None if rendezvous.rank else listener):
        bench.add(structs.AllReduce(address(total), address(TERMS[rendezvous.rank]), total.shape[1], 0))
        bench.add(structs.GatherLogits(address(gathered), address(SHARES[rendezvous.rank]), address(starts)))
        outcomes = {bench.run([chunk])[0] for _ in range(steps)}
    return outcomes, total, gathered


def three_ranks(shared_file, steps):
    """A caller that does not know the key gets there first."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(3) as pool:
        with socket.create_connection(listener.getsockname()) as stranger:
            stranger.sendall(b"bad" + bytes([0, 0, 0, 1]))
        all_rendezvous = [Rendezvous(rank, 3, *listener.getsockname(), b"key", shared_file) for rank in range(3)]
        return list(pool.map(one_rank, all_rendezvous, [listener] * 3, steps))


@pytest.mark.parametrize("way", ["memory", "sockets"])
def test_every_rank_gets_the_sum_in_rank_order_and_the_first_gets_all_shares(kernels, tmp_path, way):
    with (tmp_path / "memory").open("w+b") as file:
        results = three_ranks(file.fileno() if way == "memory" else None, [5, 5, 5])
    for outcomes, total, _ in results:
        assert outcomes == {OUTCOME["done"]} and np.array_equal(total, TERMS[0] + TERMS[1] + TERMS[2])
    assert np.array_equal(results[0][2], np.hstack(SHARES))


def test_a_rank_that_hangs_up_ends_the_others_steps(kernels):
    first, second, _ = three_ranks(None, [1, 1, 0])
    assert first[0] == second[0] == {OUTCOME["peer_lost"]}
