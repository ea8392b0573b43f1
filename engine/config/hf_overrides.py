"""Applies `hf_overrides` to a checkpoint's config, and refuses an override that the config would leave unread."""

from collections.abc import Mapping

from engine.config.errors import EngineError

# A multimodal checkpoint may have these in `text_config` too, but the values at its top level are the ones that count.
_KEYS_OF_THE_WHOLE_MODEL = ("architectures", "model_type", "tie_word_embeddings")
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
# These describe the trained model. Newer configs keep them in the same section as the scaling, which users override.
_UNSCALED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")


def apply_overrides(values: Mapping[str, object], overrides: Mapping[str, object]) -> dict[str, object]:
    """As in vLLM, a nested model's config, such as `text_config`, is updated. Any other object is replaced whole."""
    result = dict(values)
    for key, override in overrides.items():
        original = values.get(key)
        if not isinstance(original, Mapping) or not isinstance(override, Mapping):
            result[key] = override
        elif "model_type" in original:
            result[key] = apply_overrides(original, override)
        elif key in _ROPE_SECTIONS:
            kept = {name: original[name] for name in _UNSCALED_ROPE_KEYS if name in original}
            result[key] = {**kept, **override}
        else:
            result[key] = override

    for key, override in overrides.items():
        _check_is_read(key, override, result)
    return result


def _check_is_read(key: str, override: object, config: Mapping[str, object]) -> None:
    """Raises if another place in the overridden config has a different value for the setting, and takes precedence."""
    text_config = config.get("text_config")
    if isinstance(text_config, Mapping):
        config = {**config, **text_config}  # the language model is built from both
    sections = []
    if key not in _KEYS_OF_THE_WHOLE_MODEL:
        sections.append("text_config")
    if key in _UNSCALED_ROPE_KEYS:
        sections += _ROPE_SECTIONS
    for name in sections:
        section = config.get(name)
        if isinstance(section, Mapping) and section.get(key, override) != override:
            raise EngineError(
                f"hf_overrides sets {key}, which would have no effect, because this model reads it from {name}; "
                f"set it within {name} instead"
            )
    if key == "rope_parameters" and config.get("rope_scaling") not in (None, override):
        raise EngineError(
            "hf_overrides sets rope_parameters, which would have no effect, because this model has rope_scaling; "
            "set rope_scaling instead"
        )
