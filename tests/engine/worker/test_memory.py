"""The size of the KV pool, the host's limits, and what stays resident."""

import psutil
import pytest

from engine import LLM, EngineError
from engine.config import FULL_ATTENTION, CacheGroup, CacheLayout, LayerCache
from engine.config.engine_args import EngineArgs
from engine.worker.host import usable_cores, usable_memory
from engine.worker.sizing import MemoryRequirement, size_pool, size_pool_for_ranks
from tests.engine.api_helpers import complete, greedy
from tests.engine.checkpoints import PROMPT

MIB, GIB = 2**20, 2**30
LAYOUT = CacheLayout((LayerCache(32 * 1024, "float16"),), 16, (FULL_ATTENTION,))  # a page is 1 MiB


@pytest.mark.parametrize(
    ("options", "positions", "spare", "on_host", "pages", "max_model_len"),
    [
        ({}, 8192, 100 * GIB, True, 4096, 8192),
        ({"max_num_seqs": 2}, 160, 100 * GIB, True, 64 * 10, 160),
        ({}, 131072, 100 * GIB, True, 8192, 131072),
        ({}, 131072, 2 * GIB, True, 1024, 16384),
        ({"max_model_len": 24000}, 131072, 2 * GIB, True, 1500, 24000),
        ({}, 8192, 10 * GIB, False, 10240, 8192),
        ({"kv_cache_memory_bytes": 10 * MIB + 5}, 8192, GIB, True, 10, 160),
        ({"num_gpu_blocks_override": 7}, 8192, GIB, True, 7, 112),
    ],
)
def test_the_size_of_the_pool(options, positions, spare, on_host, pages, max_model_len):
    size = size_pool(EngineArgs(**options), LAYOUT, positions, model_bytes=GIB, memory=GIB + spare, on_host=on_host)
    assert (size.pages, size.max_model_len) == (pages, max_model_len)


@pytest.mark.parametrize(
    ("options", "spare_mib", "full_pages", "window_pages", "max_model_len"),
    [
        ({}, 6000, 1000, 1000, 16_000),
        ({}, 60_000, 60_000 - 5 * 64 * 129, 64 * 129, 131_072),
        ({"max_model_len": 80_000}, 6000, 5000, 200, 80_000),
    ],
    ids=["equal pools", "a window for every slot", "a chosen length comes first"],
)
def test_memory_that_window_layers_cannot_use_goes_to_the_full_layers(
    options, spare_mib, full_pages, window_pages, max_model_len
):
    """One layer in six has full attention. A sequence holds at most 129 pages of the others."""
    window = CacheGroup(1024)
    layout = CacheLayout(LAYOUT.layers * 6, 16, (FULL_ATTENTION, *[window] * 5))
    size = size_pool(EngineArgs(**options), layout, 131_072, model_bytes=0, memory=spare_mib * MIB, on_host=False)
    assert size.pages_by_group == {FULL_ATTENTION: full_pages, window: window_pages}
    assert size.max_model_len == max_model_len


def test_ranks_on_one_host_share_its_memory_and_the_fullest_host_decides():
    def pages(*homes):
        return size_pool_for_ranks(
            EngineArgs(),
            [MemoryRequirement(memory_domain, True, 4 * GIB, GIB, 0, LAYOUT) for memory_domain in homes],
            2**20,
        ).pages

    assert [pages("a"), pages("a", "b"), pages("a", "a", "b")] == [1536, 1536, 512]  # half of what is spare


def test_a_model_that_does_not_fit_is_told_both_sizes():
    with pytest.raises(EngineError, match=r"needs 3\.0 GB of memory and 900 MB is available.*wint8"):
        size_pool(EngineArgs(), LAYOUT, 8192, model_bytes=3 * 10**9, memory=9 * 10**8, on_host=True)


VERSION_1 = "4:memory:{0}\n3:cpu,cpuacct:{0}\n0::/\n", "cpu/{}cpu.cfs_quota_us", "memory/{}memory.limit_in_bytes"
VERSION_2 = "0::{0}\n", "{}cpu.max", "{}memory.max"


@pytest.mark.parametrize(("membership", "quota", "limit"), [VERSION_1, VERSION_2], ids=["v1", "v2"])
@pytest.mark.parametrize("group", ["", "slice/", "slice/service/"], ids=["container", "slice", "service"])
def test_the_limits_of_a_cgroup_and_of_those_above_it_are_honoured(
    tmp_path, monkeypatch, membership, quota, limit, group
):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr("engine.worker.host.CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("engine.worker.host.CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr("engine.worker.topology.SYSFS_ROOT", tmp_path / "absent")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    (tmp_path / "membership").write_text(membership.format("/slice/service"))
    write(f"cpu/{group}cpu.cfs_period_us", 100000)
    period = " 100000" * quota.endswith("max")
    write(quota.format(group), f"max{period}" if period else -1)
    write(limit.format(group), "max" if period else 2**63 - 4096)
    assert usable_cores() == 8 and usable_memory() > 100 * MIB
    write(quota.format(group), f"350000{period}")
    write(limit.format(group), psutil.Process().memory_info().rss + 50 * MIB)
    assert usable_cores() == 3 and 40 * MIB < usable_memory() < 60 * MIB


@pytest.mark.parametrize(("options", "warned"), [({}, True), ({"max_model_len": 32}, False)])
def test_a_pool_that_shortens_the_context_says_so(checkpoint, caplog, options, warned):
    LLM(checkpoint(), num_gpu_blocks_override=2, threads=1, **options).close()
    assert ("holds 32 tokens, so max_model_len is reduced to that from the model's 256" in caplog.text) == warned


def test_the_pool_costs_memory_only_as_it_is_used(checkpoint, backend):
    def resident_with(pool_bytes):
        with LLM(checkpoint(), backend=backend, kv_cache_memory_bytes=pool_bytes) as llm:
            complete(llm, PROMPT, greedy())
            return psutil.Process().memory_info().rss

    small = resident_with(MIB)
    assert resident_with(GIB) - small < 50 * MIB
