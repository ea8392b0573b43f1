"""A start from the weight cache gives the same bits as one without it, whatever has happened to the cache."""

import os
import resource
import shutil
import signal
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest

from engine import LLM
from engine.backends.cpu import context, mapped_file, packing, weight_cache, weight_cache_key
from engine.backends.cpu.weight_cache import WeightCache
from engine.program.backend import NodeThreads
from engine.weights import fingerprint
from engine.weights.safetensors_files import read_header
from engine.worker import model_runner
from tests.engine.api_helpers import ENGINE, complete, edit_json, greedy, prompt_logprobs, refusal, run_engine
from tests.engine.checkpoints import CASES, PROMPT
from tests.engine.quantized_cases import QUANTIZED_CASES
from tests.engine.weights.gguf_files import write_gguf

WINT4 = {"quantization": "wint4"}
KEYS = [digit * 64 for digit in "abc"]
CONTENTS = np.random.default_rng(0).integers(256, size=10_000, dtype=np.uint8)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_WEIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("ENGINE_WEIGHT_CACHE_SIZE")
    return WeightCache.from_environment()


@pytest.fixture
def packed_matrices(monkeypatch):
    """Lists each matrix that this process packs from a checkpoint."""
    matrices = []
    pack = packing.PackedWeights._pack

    def recording_pack(weights, matrix):
        matrices.append(matrix)
        pack(weights, matrix)

    monkeypatch.setattr(packing.PackedWeights, "_pack", recording_pack)
    return matrices


def load(model, **options):
    return LLM(model, **{"backend": "cpu", "threads": 1, "skip_tokenizer_init": True} | options)


def result(model, **options):
    with load(model, **options) as llm:
        return prompt_logprobs(llm, PROMPT[:12]).tobytes()


def uncached_result(model, **options):
    return result(model, enable_weight_cache=False, **options)


def entries(cache):
    return [file.path for file in cache.files()]


def negate_one_row_in_place(folder):
    """Changes a few weights that no sample covers, and leaves the file's inode, size and modification time alone."""
    path = folder / "model.safetensors"
    before = path.stat()
    tensor = read_header(path)["model.layers.0.mlp.down_proj.weight"]
    row = tensor.read_rows(range(1)).copy()
    row.view(np.uint8)[:, row.itemsize - 1 :: row.itemsize] ^= 0x80
    with path.open("r+b") as file:
        file.seek(tensor.offset)
        file.write(row.tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_with_common_mean(folder):
    """The embedding has enough rows, with enough in common, for their mean to be subtracted."""
    case = CASES["llama"].but(vocab_size=320)
    tensors = case.tensors()
    tensors["model.embed_tokens.weight"] += 1
    return case.write(folder, tensors)


def write_q4_0(folder):
    folder.mkdir()
    case = CASES["llama"].but(hidden_size=128, intermediate_size=192, num_attention_heads=4)
    return write_gguf(folder / "model.gguf", case, lambda _: gguf.GGMLQuantizationType.Q4_0)


@pytest.mark.parametrize(
    ("write", "options"),
    [
        pytest.param(write_with_common_mean, WINT4, id="wint4"),
        pytest.param(CASES["deepseek"].write, {"quantization": "wint8"}, id="experts"),
        pytest.param(CASES["llama"].write, WINT4 | {"kv_cache_dtype": "fp8"}, id="fp8-kv"),
        pytest.param(QUANTIZED_CASES["gptq-reordered"].write, {}, id="gptq"),
        pytest.param(CASES["deepseek-block-fp8"].write, {}, id="widened-fp8"),
        pytest.param(QUANTIZED_CASES["compressed-fp8-blocks"].write, {}, id="fp8"),
        pytest.param(write_q4_0, {}, id="gguf"),
    ],
)
def test_a_second_start_packs_nothing_and_gives_the_same_bits(tmp_path, packed_matrices, write, options):
    model = write(tmp_path / "model")
    expected = uncached_result(model, **options)
    assert result(model, **options) == expected
    packed_matrices.clear()
    assert result(model, **options) == expected
    assert packed_matrices == []


@pytest.mark.parametrize(
    "change",
    [
        {"quantization": "wint8"},
        {"kv_cache_dtype": "fp8"},
        {"hf_overrides": {"num_hidden_layers": 1}},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_options_that_change_the_packed_bytes_get_entries_of_their_own(folder, cache, change):
    result(folder, **WINT4)
    expected = uncached_result(folder, **WINT4 | change)
    assert [result(folder, **WINT4 | change) for _ in range(2)] == [expected, expected]
    assert len(entries(cache)) == 1 + change.get("tensor_parallel_size", 1)


def test_options_that_leave_the_packed_bytes_alone_share_an_entry(folder, cache):
    result(folder, **WINT4)
    result(folder, **WINT4, threads=2, block_size=8, max_num_seqs=3)
    assert len(entries(cache)) == 1


def test_a_draft_model_of_the_same_shape_has_its_own_entry(folder, tmp_path, cache):
    draft = Path(shutil.copytree(folder, tmp_path / "draft"))
    negate_one_row_in_place(draft)
    options = WINT4 | {"speculative_config": {"model": str(draft), "method": "draft_model"}}
    expected = uncached_result(folder, **options)
    assert entries(cache) == []
    assert [result(folder, **options) for _ in range(2)] == [expected, expected]
    assert len(entries(cache)) == 2


def test_a_config_that_reads_the_same_files_differently_misses(tmp_path, cache):
    case = QUANTIZED_CASES["gptq"]
    model = case.write(tmp_path / "model")
    before = result(model)
    edit_json(
        model / "config.json", quantization_config=case.config["quantization_config"] | {"checkpoint_format": "gptq_v2"}
    )
    assert result(model) == uncached_result(model) != before


@pytest.mark.parametrize(("module", "name"), [(context, "build_key"), (weight_cache_key, "_code_digest")])
def test_other_kernels_or_other_packing_code_miss(folder, cache, monkeypatch, module, name):
    result(folder, **WINT4)
    monkeypatch.setattr(module, name, lambda *_: "another version")
    result(folder, **WINT4)
    assert len(entries(cache)) == 2


def test_the_portable_build_does_not_use_the_entry_of_the_native_one(folder, cache, monkeypatch):
    monkeypatch.setenv("ENGINE_CPU", "native")
    result(folder, **WINT4)
    monkeypatch.setenv("ENGINE_CPU", "portable")
    assert result(folder, **WINT4) == uncached_result(folder, **WINT4)
    assert len(entries(cache)) == 2


def test_a_checkpoint_that_is_overwritten_in_place_misses(folder):
    before = result(folder, **WINT4)
    negate_one_row_in_place(folder)
    assert result(folder, **WINT4) == uncached_result(folder, **WINT4) != before


def test_a_checkpoint_that_is_overwritten_while_it_is_read_is_not_cached(folder, cache, monkeypatch):
    pack_all = packing.PackedWeights._pack_all

    def pack_and_overwrite(*arguments):
        block = pack_all(*arguments)
        negate_one_row_in_place(folder)
        return block

    monkeypatch.setattr(packing.PackedWeights, "_pack_all", pack_and_overwrite)
    result(folder, **WINT4)
    assert entries(cache) == []


def test_a_file_is_identified_only_once_another_write_would_change_its_timestamp(folder, monkeypatch):
    monkeypatch.setattr(fingerprint, "_FINE_TICK_SECONDS", 0.3)
    path = folder / "model.safetensors"
    path.touch()
    fingerprint.files_fingerprint(read_header(path))
    assert time.time() >= path.stat().st_ctime + 0.3


def flip_bit(contents, position):
    contents[position] ^= 1
    return contents


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda contents: b"", id="empty"),
        pytest.param(lambda contents: contents[: len(contents) // 2], id="truncated"),
        pytest.param(lambda contents: bytes(len(contents)), id="zeros"),
        pytest.param(lambda contents: flip_bit(contents, 5000), id="bit-in-a-matrix"),
        pytest.param(lambda contents: flip_bit(contents, -33), id="last-bit"),
        pytest.param(lambda contents: contents[4096:8192] + contents[:4096] + contents[8192:], id="swapped-blocks"),
    ],
)
def test_a_damaged_entry_is_replaced(folder, cache, caplog, packed_matrices, damage):
    expected = result(folder, **WINT4)
    (entry,) = entries(cache)
    entry.write_bytes(damage(bytearray(entry.read_bytes())))
    assert result(folder, **WINT4) == expected
    assert f"{entry} is damaged" in caplog.text
    packed_matrices.clear()
    assert result(folder, **WINT4) == expected
    assert packed_matrices == []


def test_an_entry_under_the_name_of_another_key_is_refused(cache):
    cache.store(KEYS[0], CONTENTS)
    (entry,) = entries(cache)
    entry.rename(entry.with_stem(KEYS[1]))
    assert cache.load(KEYS[1], len(CONTENTS)) is None


def test_an_entry_of_another_user_is_neither_used_nor_deleted(cache, monkeypatch):
    cache.store(KEYS[0], CONTENTS)
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    assert cache.load(KEYS[0], len(CONTENTS)) is None
    cache.clear()
    assert len(list(cache.folder.iterdir())) == 1


def test_only_the_owner_can_read_an_entry(cache):
    old_umask = os.umask(0)
    try:
        cache.store(KEYS[0], CONTENTS)
    finally:
        os.umask(old_umask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache.folder, *entries(cache))] == [0o700, 0o600]


def test_the_least_recently_used_entry_is_evicted(cache):
    cache = WeightCache(cache.folder, max_bytes=int(2.5 * len(CONTENTS)))
    for age, key in (200, KEYS[0]), (100, KEYS[1]):
        cache.store(key, CONTENTS)
        os.utime(cache.folder / f"{key}.weights", (time.time() - age,) * 2)
    assert np.array_equal(cache.load(KEYS[0], len(CONTENTS)), CONTENTS)
    cache.store(KEYS[2], CONTENTS)
    assert {entry.stem for entry in entries(cache)} == {KEYS[0], KEYS[2]}


def test_an_entry_beyond_the_limit_evicts_nothing(cache):
    cache = WeightCache(cache.folder, max_bytes=len(CONTENTS))
    cache.store(KEYS[0], CONTENTS[:100])
    cache.store(KEYS[1], CONTENTS)
    assert [entry.stem for entry in entries(cache)] == [KEYS[0]]


def test_the_file_of_a_killed_writer_is_removed_but_not_that_of_a_running_one(cache):
    cache.folder.mkdir()
    abandoned, running = (cache.folder / f"{KEYS[0]}.{name}.partial" for name in ("killed", "running"))
    abandoned.touch()
    running.touch()
    os.utime(abandoned, (0, 0))
    cache.store(KEYS[1], CONTENTS)
    assert (abandoned.exists(), running.exists()) == (False, True)


def test_a_running_engine_outlives_its_entry(folder, cache):
    expected = result(folder, **WINT4)
    with load(folder, **WINT4) as llm:
        cache.clear()
        result(folder, quantization="wint8")
        assert prompt_logprobs(llm, PROMPT[:12]).tobytes() == expected


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_weights_that_are_placed_on_a_numa_node_are_copied(folder, cache, monkeypatch, packed_matrices):
    expected = result(folder, **WINT4)
    packed_matrices.clear()
    monkeypatch.setattr(model_runner, "place_threads", lambda *_: (NodeThreads(1, cpus=(), node=0),))
    with load(folder, **WINT4) as llm:
        assert str(cache.folder) not in Path("/proc/self/maps").read_text()
        assert prompt_logprobs(llm, PROMPT[:12]).tobytes() == expected
    assert packed_matrices == []


def test_small_pages_and_a_numa_node_together_cost_only_one_copy_of_the_weights(folder, cache, monkeypatch):
    expected = result(folder, **WINT4)
    block_bytes = cache.files()[0].num_bytes - weight_cache._CHECKSUM_BYTES
    monkeypatch.setattr(model_runner, "place_threads", lambda *_: (NodeThreads(1, cpus=(), node=0),))
    monkeypatch.setattr(mapped_file, "_has_huge_pages", lambda: True)
    monkeypatch.setattr(mapped_file, "_bytes_mapped_in_huge_pages", lambda: 0)
    monkeypatch.setattr(mapped_file, "_HUGE_PAGE_BYTES", 64)  # far smaller than the entry, as for a real model
    allocated_sizes = []
    aligned_empty = context.aligned_empty

    def recording_aligned_empty(num_bytes):
        allocated_sizes.append(num_bytes)
        return aligned_empty(num_bytes)

    for module in context, mapped_file:
        monkeypatch.setattr(module, "aligned_empty", recording_aligned_empty)
    assert result(folder, **WINT4) == expected
    assert allocated_sizes.count(block_bytes) == 1


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_closing_an_engine_unmaps_its_entry(folder, cache, monkeypatch):
    monkeypatch.setattr(model_runner, "place_threads", lambda *_: ())
    result(folder, **WINT4)
    with load(folder, **WINT4):
        assert str(cache.folder) in Path("/proc/self/maps").read_text()
    assert str(cache.folder) not in Path("/proc/self/maps").read_text()


@pytest.mark.skipif(not mapped_file._has_huge_pages(), reason="needs transparent huge pages")
@pytest.mark.parametrize(("huge_bytes", "is_mapped"), [(8 << 20, True), (0, False)])
def test_a_file_is_copied_if_linux_maps_it_in_small_pages(cache, monkeypatch, huge_bytes, is_mapped):
    contents = np.resize(CONTENTS, 8 << 20)
    cache.store(KEYS[0], contents)
    monkeypatch.setattr(mapped_file, "_bytes_mapped_in_huge_pages", iter([0, huge_bytes]).__next__)
    loaded = cache.load(KEYS[0], len(contents))
    assert np.array_equal(loaded, contents)
    assert (str(cache.folder) in Path("/proc/self/maps").read_text()) == is_mapped
    assert not loaded.flags.writeable and loaded.ctypes.data % context.ALIGNMENT == 0


def test_a_tilde_in_the_folders_name_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ENGINE_WEIGHT_CACHE", "~/weights")
    assert WeightCache.from_environment().folder == tmp_path / "weights"


def test_a_folder_that_cannot_be_written_is_done_without(folder, monkeypatch):
    monkeypatch.setenv("ENGINE_WEIGHT_CACHE", str(folder / "config.json" / "cache"))
    assert result(folder, **WINT4) == uncached_result(folder, **WINT4)


def test_a_write_that_runs_out_of_space_leaves_no_file(cache):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so the write fails, as on a full disk
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(CONTENTS) // 2, limits[1]))
    try:
        cache.store(KEYS[0], CONTENTS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(cache.folder.iterdir()) == []


def test_an_entry_never_takes_most_of_the_free_disk(cache, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=len(CONTENTS) + 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    cache.store(KEYS[0], CONTENTS)
    assert entries(cache) == []


def test_readers_see_whole_entries_or_none_while_writers_evict_each_other(cache, caplog):
    cache = WeightCache(cache.folder, max_bytes=int(2.5 * len(CONTENTS)))

    def store_and_load(turn):
        cache.store(KEYS[turn % 3], CONTENTS + turn % 3)
        loaded = cache.load(KEYS[turn % 3], len(CONTENTS))
        return None if loaded is None else np.array_equal(loaded, CONTENTS + turn % 3)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(store_and_load, range(200))) - {None} == {True}
    assert "damaged" not in caplog.text
    assert sum(file.num_bytes for file in cache.files()) <= cache.max_bytes


@pytest.mark.full
def test_processes_that_start_together_leave_one_entry(folder, cache):
    arguments = ["generate", str(folder), "ab", "--max-tokens=6", "--temperature=0", "-q", "wint4", "--threads=1"]
    processes = [subprocess.Popen([ENGINE, *arguments], stdout=subprocess.PIPE, encoding="utf-8") for _ in range(3)]
    outputs = {process.communicate()[0] for process in processes}
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert outputs == {run_engine(*arguments).stdout}
    assert [entry.suffix for entry in entries(cache)] == [".weights"]


def test_a_weight_update_leaves_the_cache_as_it_is(folder, tmp_path, cache):
    trained = Path(shutil.copytree(folder, tmp_path / "trained"))
    negate_one_row_in_place(trained)
    initial = result(folder, **WINT4)
    before = {entry: entry.read_bytes() for entry in entries(cache)}
    with load(folder, **WINT4) as llm:
        complete(llm, PROMPT, greedy(1))
        llm.update_weights(trained)
        assert prompt_logprobs(llm, PROMPT[:12]).tobytes() == uncached_result(trained, **WINT4) != initial
    assert {entry: entry.read_bytes() for entry in entries(cache)} == before


def test_float_weights_are_not_cached(folder, cache):
    result(folder)
    assert not cache.folder.exists()


def test_a_size_of_zero_neither_reads_nor_writes_the_cache(folder, cache, monkeypatch, packed_matrices):
    result(folder, **WINT4)
    packed_matrices.clear()
    monkeypatch.setenv("ENGINE_WEIGHT_CACHE_SIZE", "0")
    result(folder, **WINT4)
    assert packed_matrices
    result(folder, quantization="wint8")
    assert len(entries(cache)) == 1


@pytest.mark.parametrize("size", ["lots", "-1"])
def test_a_size_that_is_not_one_is_refused(folder, monkeypatch, size):
    monkeypatch.setenv("ENGINE_WEIGHT_CACHE_SIZE", size)
    assert f"ENGINE_WEIGHT_CACHE_SIZE is {size!r}" in refusal(folder, backend="cpu", **WINT4)


def test_the_command_shows_and_clears_only_the_files_of_the_cache(cache, monkeypatch):
    monkeypatch.setenv("ENGINE_WEIGHT_CACHE_SIZE", "2GB")
    cache.store(KEYS[0], np.resize(CONTENTS, 10**6))
    other_file = cache.folder / "my.weights"
    other_file.touch()
    assert run_engine("cache").stdout == f"{cache.folder}: 1 file(s), 1.0 MB of 2.0 GB\n"
    assert run_engine("cache", "--clear").stdout == f"{cache.folder}: 0 file(s), 0.0 MB of 2.0 GB\n"
    monkeypatch.setenv("ENGINE_WEIGHT_CACHE_SIZE", "0")
    assert run_engine("cache").stdout == f"{cache.folder}: 0 file(s), 0.0 MB; the cache is switched off\n"
    assert list(cache.folder.iterdir()) == [other_file]
