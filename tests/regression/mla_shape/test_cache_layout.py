"""Each MLA layer's cache has its own width and dtype, known from the config with no layer object at hand."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config import CacheLayout, EngineError, LayerCache, ShardPlan
from tests.regression.specs import model_spec, seeded

PLAIN, WINDOW = LayerCache(576, "bfloat16"), LayerCache(656, "uint8")


def mla(windows, latent=512, rope=64, **config):
    shape = {"kv_lora_rank": latent, "qk_rope_head_dim": rope, "num_hidden_layers": len(windows)}
    shape |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
    return model_spec(**shape | {"window_attn_skip_freq": windows, "sliding_window": 32} | config)


def layout(model, dtype="bfloat16", block_size=64):
    return CacheLayout.for_plan(ShardPlan(model), dtype, block_size)


def row_bytes(window, latent, rope, dtype):
    """The oracle: the size of a record with the row's fields."""
    if window:
        return struct.calcsize("=" + "128B" * (latent // 128) + "f" * (latent // 128) + "H" * rope)
    return struct.calcsize(f"={latent + rope}{'f' if dtype == 'float32' else 'H'}")


def test_a_plain_layer_then_a_window_layer_are_576_bfloat16_then_656_uint8():
    assert layout(mla([0, 1])).layers == (PLAIN, WINDOW)


def test_the_wider_row_is_the_smaller_in_bytes_so_no_one_shape_covers_both():
    cache = layout(mla([0, 1]))
    assert [layer.row_bytes for layer in cache.layers] == [1152, 656]
    assert cache.page_bytes == 64 * (1152 + 656)


def test_only_flagged_layers_have_a_window():
    assert [layer.attention.window for layer in mla([1, 0, 1]).layers] == [32, None, 32]
    assert layout(mla([1, 1], window_attn_skip_freq=None)).layers == (PLAIN, PLAIN)


@seeded
@given(
    st.lists(st.integers(0, 1), min_size=1, max_size=12),
    st.integers(1, 8).map(lambda groups: groups * 128),
    st.integers(1, 64).map(lambda pairs: pairs * 2),
    st.sampled_from(["float32", "bfloat16", "float16"]),
    st.integers(1, 64),
    st.integers(0, 10**9),
)
def test_every_layer_and_page_has_the_bytes_of_its_fields(windows, latent, rope, dtype, block_size, memory):
    cache = layout(mla(windows, latent, rope), dtype, block_size)
    expected = [row_bytes(window, latent, rope, dtype) for window in windows]
    assert [layer.row_bytes for layer in cache.layers] == expected
    assert [layer.dtype for layer in cache.layers] == ["uint8" if window else dtype for window in windows]
    page = block_size * sum(expected)
    assert cache.pages_in(memory) * page <= memory < (cache.pages_in(memory) + 1) * page
    assert cache.pages_for(memory) == len(range(0, memory, block_size))


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_every_rank_holds_the_whole_latent_row(ranks):
    for rank in range(ranks):
        plan = ShardPlan(mla([0, 1]), ranks, rank)
        assert CacheLayout.for_plan(plan, "bfloat16", 64).layers == (PLAIN, WINDOW)
        with pytest.raises(EngineError, match="no KV heads"):
            plan.kv_heads(0)


def test_a_window_layer_needs_whole_groups_of_128_and_a_plain_layer_does_not():
    assert layout(mla([0], latent=192)).layers == (LayerCache(256, "bfloat16"),)
    with pytest.raises(EngineError, match=r"layer 1 .* such as 128 or 256; it is 192"):
        layout(mla([0, 1], latent=192))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_hidden_layers": 3}, "has 2 entries; expected one for each of 3 layers"),
        ({"window_attn_skip_freq": [0, 2]}, "is 2; expected one of 0, 1"),
        ({"sliding_window": None}, "sliding_window is missing"),
    ],
)
def test_a_config_that_leaves_a_layer_undefined_is_refused(config, cause):
    with pytest.raises(EngineError, match=cause):
        mla([0, 1], **config)
