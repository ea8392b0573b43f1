"""The model families, one file each."""

from engine.models import ernie4_5, llama, mistral, qwen2, qwen3
from engine.models.family import Family
from engine.spec import Config, EngineError

FAMILIES = (llama.FAMILY, mistral.FAMILY, qwen2.FAMILY, qwen3.FAMILY, ernie4_5.FAMILY)


def family_of(config: Config) -> Family:
    named = config.items("architectures") or [config.text("model_type")]
    for family in FAMILIES:
        if any(name in named for name in (family.model_type, *family.architectures)):
            return family
    known = ", ".join(family.architectures[0] for family in FAMILIES)
    raise EngineError(f"{config.source}: the architecture {named[0]} is not supported; the engine runs {known}")
