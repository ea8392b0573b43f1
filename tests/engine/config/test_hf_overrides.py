"""An override of config.json takes effect, or is refused."""

import pytest

from engine import EngineError
from engine.config.hf_overrides import apply_overrides

YARN = {"rope_type": "yarn", "factor": 4.0}
UNSCALED = {"rope_theta": 1e7, "partial_rotary_factor": 0.25}
TEXT = {"model_type": "text", "max_position_embeddings": 8, "rope_parameters": {"rope_type": "default", **UNSCALED}}
MULTIMODAL = {"model_type": "whole", "text_config": TEXT}


def test_a_new_scaling_keeps_the_models_own_theta():
    overridden = apply_overrides(MULTIMODAL, {"model_type": "other", "text_config": {"rope_parameters": YARN}})
    assert overridden == {"model_type": "other", "text_config": TEXT | {"rope_parameters": YARN | UNSCALED}}
    assert apply_overrides({"rope_scaling": {"low_freq_factor": 1}}, {"rope_scaling": YARN}) == {"rope_scaling": YARN}


@pytest.mark.parametrize(
    ("config", "overrides", "advice"),
    [
        (MULTIMODAL, {"max_position_embeddings": 99}, "set it within text_config"),
        (MULTIMODAL, {"rope_parameters": YARN}, "set it within text_config"),
        (MULTIMODAL, {"rope_theta": 50}, "set it within rope_parameters"),
        (TEXT, {"rope_theta": 50}, "set it within rope_parameters"),
        ({"rope_scaling": {"rope_type": "llama3"}}, {"rope_parameters": YARN}, "set rope_scaling instead"),
    ],
)
def test_an_override_that_the_model_would_not_read_is_refused(config, overrides, advice):
    with pytest.raises(EngineError, match=advice):
        apply_overrides(config, overrides)
