"""The size of the KV pool, the host's limits, and what stays resident."""

import psutil
import pytest

from engine import LLM, EngineError
from engine.runtime.host import usable_cores, usable_memory
from engine.runtime.options import Options
from engine.runtime.sizing import Needs, fit, size_pool
from engine.spec import CacheLayout, LayerCache
from tests.engine.asking import complete, greedy
from tests.engine.checkpoints import PROMPT

MIB, GIB = 2**20, 2**30
LAYOUT = CacheLayout((LayerCache(32 * 1024, "float16"),), 16)  # a page is 1 MiB


@pytest.mark.parametrize(
    ("options", "positions", "spare", "on_host", "pages", "max_model_len"),
    [
        ({}, 8192, 100 * GIB, True, 4096, 8192),
        ({"max_num_seqs": 2}, 160, 100 * GIB, True, 2 * 10 + 96, 160),
        ({}, 131072, 100 * GIB, True, 8192, 131072),
        ({}, 131072, 2 * GIB, True, 1024, 16384),
        ({"max_model_len": 24000}, 131072, 2 * GIB, True, 1500, 24000),
        ({}, 8192, 10 * GIB, False, 10240, 8192),
        ({"kv_cache_memory_bytes": 10 * MIB + 5}, 8192, GIB, True, 10, 160),
        ({"num_gpu_blocks_override": 7}, 8192, GIB, True, 7, 112),
    ],
)
def test_the_size_of_the_pool(options, positions, spare, on_host, pages, max_model_len):
    size = size_pool(Options(**options), LAYOUT, positions, model_bytes=GIB, memory=GIB + spare, on_host=on_host)
    assert (size.pages, size.max_model_len) == (pages, max_model_len)


def test_ranks_on_one_host_share_its_memory_and_the_fullest_host_decides():
    def pages(*homes):
        return fit(Options(), [Needs(home, True, 4 * GIB, GIB, 0, LAYOUT) for home in homes], 2**20).pages

    assert [pages("a"), pages("a", "b"), pages("a", "a", "b")] == [1536, 1536, 512]  # half of what is spare


def test_a_model_that_does_not_fit_is_told_both_sizes():
    with pytest.raises(EngineError, match=r"needs 3\.0 GB of memory and 900 MB is available.*wint8"):
        size_pool(Options(), LAYOUT, 8192, model_bytes=3 * 10**9, memory=9 * 10**8, on_host=True)


def test_a_containers_limits_are_honoured(tmp_path):
    cores = usable_cores(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert usable_cores(tmp_path) == cores and usable_memory(tmp_path) > 100 * MIB
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text(f"{psutil.Process().memory_info().rss + 50 * MIB}\n")
    assert usable_cores(tmp_path) == 1 and 40 * MIB < usable_memory(tmp_path) < 60 * MIB


def test_the_pool_costs_memory_only_as_it_is_used(checkpoint, backend):
    def resident_with(pool_bytes):
        with LLM(checkpoint(), backend=backend, kv_cache_memory_bytes=pool_bytes) as llm:
            complete(llm, PROMPT, greedy())
            return psutil.Process().memory_info().rss

    small = resident_with(MIB)
    assert resident_with(GIB) - small < 50 * MIB
