"""A real model with plain and window layers: its cache's bytes, its logits, and its chunks and prefix hits."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from engine import EngineError, SamplingParams
from engine.config import LayerCache
from engine.worker.model_runner import EngineConfig
from tests.regression.checkpoints import DEEPSEEK, PROMPT
from tests.regression.devices import cases, every_device, trace
from tests.regression.mla_shape import reference


def mixed(windows, latent=256, rope=6):
    shape = {"num_hidden_layers": len(windows), "kv_lora_rank": latent, "qk_rope_head_dim": rope}
    dense = replace(DEEPSEEK, sparse=()).but(first_k_dense_replace=len(windows))
    return dense.but(window_attn_skip_freq=windows, sliding_window=11, **shape)


MIXED = mixed([0, 1, 0, 1])


def first_pages(device, case, tensors, folder, **options):
    """Page 0 of each layer, once it holds the prompt's first 16 tokens, and what NumPy says that they stand for."""
    with device.load(case.write(folder, tensors), **options) as llm:
        trace(llm, PROMPT[:16], max_tokens=1)
        pages = [rows.tobytes() for rows in llm._engine.backend.read_kv([0], 16)]
    return pages, reference.forward(case, tensors, PROMPT[:16])[1]


@every_device
def test_a_window_row_has_the_bytes_that_numpy_encodes(device, tmp_path):
    case = mixed([1], 512, 64)
    tensors = case.tensors()
    gain = tensors["model.layers.0.self_attn.kv_a_layernorm.weight"]
    gain[:128] = 0  # a group that needs the floor
    gain[128:256] *= 2.0 ** -np.linspace(0, 20, 128)  # and one that reaches the subnormals
    (page,), (values,) = first_pages(device, case, tensors, tmp_path)
    found, expected = np.frombuffer(page, reference.row_type(512, 64)), reference.encode(*values)
    assert len(page) == 16 * 656
    for field, bits in ("codes", np.uint8), ("rope", np.uint16):  # a float64 value may round the other way
        assert np.mean(found[field].view(bits) == expected[field].view(bits)) > 0.995
    assert np.allclose(found["scales"], expected["scales"], rtol=1e-5, atol=0)


@every_device
def test_a_plain_layer_then_a_window_layer_hold_576_bfloat16_then_656_bytes(device, tmp_path):
    case = mixed([0, 1], 512, 64)
    (plain, window), (values, _) = first_pages(device, case, case.tensors(), tmp_path, kv_cache_dtype="bfloat16")
    assert (len(plain), len(window)) == (16 * 576 * 2, 16 * 656)
    rows = np.frombuffer(plain, ml_dtypes.bfloat16).reshape(16, 576).astype(float)
    assert np.allclose(rows, np.hstack(values), rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize(("device", "ranks"), cases((1,), (2,), quick_on_paddle=[(1,)]), ids=str)
def test_a_mixed_model_matches_numpy(device, tmp_path, ranks):
    with device.load(MIXED.write(tmp_path), ranks) as llm:
        made, found = trace(llm)
    tensors, tokens = MIXED.tensors(), PROMPT + made[:-1]
    (expected, _), (unpacked, _) = (reference.forward(MIXED, tensors, tokens, packed) for packed in (True, False))
    assert np.abs(found - expected).mean() < 1e-3 and np.abs(found - expected).max() < 0.05
    assert np.abs(found - unpacked).mean() > 5e-3  # so the first bound tells packed rows from plain ones


def assert_same(device, found, expected):
    """To the bit on the cpu backend. Elsewhere another order of summation may move a value to the next FP8 code."""
    assert found[0] == expected[0]
    assert np.abs(found[1] - expected[1]).mean() <= (0 if device.backend == "cpu" else 1e-3)


@every_device
@pytest.mark.parametrize(("length", "chunk"), [(8, 4), (45, 7)])
def test_prefill_in_chunks_is_the_same_as_at_once(device, tmp_path, length, chunk):
    with device.load(MIXED.write(tmp_path)) as whole, device.load(tmp_path, max_num_batched_tokens=chunk) as chunked:
        assert_same(device, trace(chunked, PROMPT[:length]), trace(whole, PROMPT[:length]))


@every_device
def test_a_prefix_hit_is_the_same_as_a_miss(device, tmp_path):
    with device.load(MIXED.write(tmp_path), enable_prefix_caching=False) as llm:
        expected = trace(llm, score_prompt=False)
    with device.load(tmp_path, block_size=5) as llm:
        sibling = {"prompt_token_ids": [*PROMPT[:33], 1, 2, 3]}
        assert [llm.generate(sibling, SamplingParams())[0].num_cached_tokens for _ in range(2)] == [0, 35]
        assert_same(device, trace(llm, score_prompt=False), expected)
        assert llm._engine.scheduler.pool.touched < 11 + 10  # less than both sequences apart


@every_device
def test_the_pool_is_sized_by_each_layers_own_row(device, tmp_path):
    page = 16 * (576 * 2 + 656)
    folder = mixed([0, 1], 512, 64).write(tmp_path)
    with device.load(folder, kv_cache_dtype="bfloat16", kv_cache_memory_bytes=8 * page - 1) as llm:
        assert llm._engine.scheduler.pool.size == 7


@every_device
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(576, "bfloat16"), (576, "bfloat16")], "layer 1's cache has rows of 576 x bfloat16"),
        ([(656, "uint8"), (656, "uint8")], "layer 0's cache has rows of 656 x uint8"),
        ([(576, "uint8"), (656, "uint8")], "layer 0's cache has rows of 576 x uint8"),
        ([(576, "bfloat16"), (656, "fp8")], "layer 1's cache has rows of 656 x fp8"),
        ([(576, "bfloat16"), (640, "uint8")], "needs 656 x uint8"),
    ],
    ids=["one-shape", "largest-shape", "plain-dtype", "window-dtype", "no-scales"],
)
def test_a_cache_of_the_wrong_shape_is_refused_before_any_step(device, tmp_path, monkeypatch, rows, message):
    right = EngineConfig.layout
    wrong = tuple(LayerCache(*row) for row in rows)
    monkeypatch.setattr(EngineConfig, "layout", lambda self, plan: replace(right(self, plan), layers=wrong))
    with pytest.raises(EngineError, match=message):
        device.load(mixed([0, 1], 512, 64).write(tmp_path))
