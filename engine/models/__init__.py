"""The model families, one file each."""

from engine.config import EngineError, JsonConfig
from engine.models import (
    afmoe,
    bert,
    deepseek_v3,
    ernie4_5,
    ernie4_5_moe,
    gemma3,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    granite_moe,
    idefics3,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
)
from engine.models.family import Family

__all__ = ["FAMILIES", "Family", "family_of"]

FAMILIES = (
    llama.FAMILY,
    mistral.FAMILY,
    qwen2.FAMILY,
    qwen3.FAMILY,
    qwen3_moe.FAMILY,
    ernie4_5.FAMILY,
    ernie4_5_moe.FAMILY,
    glm4_moe.FAMILY,
    deepseek_v3.FAMILY,
    afmoe.FAMILY,
    mixtral.FAMILY,
    granite.FAMILY,
    granite_moe.FAMILY,
    gpt2.FAMILY,
    gemma3.FAMILY,
    phi3.FAMILY,
    gpt_oss.FAMILY,
    qwen3_next.FAMILY,
    qwen3_5.FAMILY,
    qwen3_5.MOE_FAMILY,
    idefics3.FAMILY,
    bert.FAMILY,
    bert.XLM_ROBERTA_FAMILY,
)


def family_of(config: JsonConfig) -> Family:
    """Returns the family that a config names in `architectures`, or else in `model_type`."""
    named = config.items("architectures") or [config.text("model_type")]
    for family in FAMILIES:
        if any(name in named for name in (family.model_type, *family.architectures, *family.headless_architectures)):
            return family
    known = ", ".join(family.architectures[0] for family in FAMILIES)
    raise EngineError(f"{config.source}: the architecture {named[0]} is not supported; the engine runs {known}")
