"""RoPE scaling as published checkpoints and their model cards spell it."""

import json
import math
from pathlib import Path

import pytest

from engine import LLM, EngineError
from engine.config import JsonConfig
from engine.models import family_of
from engine.weights.quantization import read_quantization_config
from tests.engine.api_helpers import complete, edit_json, greedy
from tests.regression.specs import model_spec

CONFIGS = Path(__file__).parents[4] / "shared/data/model-configs"
REFUSED = {
    "deepseek-ai--DeepSeek-V3.2": "is not supported",
}
ROPE_MAGNITUDES = {"openai--gpt-oss-20b": 1 + 0.1 * math.log(32)}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def spec_of(values):
    config = JsonConfig(values)
    spec = family_of(config).model_config(config)
    read_quantization_config(config)
    return spec


@pytest.mark.skipif(not CONFIGS.is_dir(), reason="the published configs are not beside the checkout")
def test_each_published_config_is_understood_or_refused_for_its_known_reason():
    for path in sorted(CONFIGS.glob("*.json")):
        values = json.loads(path.read_text())
        if path.stem in REFUSED:
            with pytest.raises(EngineError, match=REFUSED[path.stem]):
                spec_of(values)
        else:
            spec = spec_of(values)
            assert spec.max_positions == values.get("text_config", values)["max_position_embeddings"], path.stem
            assert spec.rope.magnitude == pytest.approx(ROPE_MAGNITUDES.get(path.stem, 1)), path.stem


def test_attn_factor_multiplies_yarns_magnitude():
    """DeepSeek-R1-0528-Qwen3-8B sets it to the reciprocal of that magnitude."""
    assert model_spec(rope_scaling=YARN).rope.magnitude == pytest.approx(1 + 0.1 * math.log(4))
    assert model_spec(rope_scaling=YARN | {"attn_factor": 0.8782488562869419}).rope.magnitude == pytest.approx(1)


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        (YARN, 131072),
        (YARN | {"factor": 1.1}, 40960),
        ({"type": "linear", "factor": 2}, 81920),
        (YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}, 40960),
    ],
)
def test_scaling_raises_the_longest_context(scaling, expected):
    assert model_spec(max_position_embeddings=40960, rope_scaling=scaling).max_positions == expected


def test_a_model_with_yarn_added_takes_a_prompt_beyond_its_own_positions(folder):
    edit_json(folder / "config.json", rope_scaling=YARN | {"original_max_position_embeddings": 256})
    with LLM(folder, max_model_len=1024) as llm:
        assert len(complete(llm, [5] * 1000, greedy(3)).token_ids) == 3


def test_yarn_added_beside_rope_parameters_keeps_their_theta():
    added = model_spec(rope_parameters={"rope_type": "default", "rope_theta": 1e6}, rope_scaling=YARN)
    assert added.rope == model_spec(rope_theta=1e6, rope_scaling=YARN).rope != model_spec(rope_scaling=YARN).rope


def test_dual_chunk_attention_limits_the_context_to_its_first_chunk():
    chunks = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
    assert model_spec(max_position_embeddings=1010000, dual_chunk_attention_config=chunks).max_positions == 253952
