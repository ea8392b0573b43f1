"""Reads the default sampling parameters from generation_config.json and from the options that override it."""

from collections.abc import Mapping
from typing import Any

from engine.config.errors import EngineError
from engine.config.json_config import JsonConfig
from engine.config.sampling import SamplingParams

_KEYS_OF_THE_FILE = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_KEYS_OF_OVERRIDES = (*_KEYS_OF_THE_FILE, "presence_penalty", "frequency_penalty", "max_new_tokens")


def default_sampling_params(file: JsonConfig | None, overrides: Mapping[str, Any] | None) -> SamplingParams:
    """As in transformers, a file's defaults are greedy unless it sets `do_sample`. With no file they are neutral."""
    defaults: dict[str, Any] = {}
    if file is not None:
        defaults = {name: file.values[name] for name in _KEYS_OF_THE_FILE if name in file}
        if not file.flag("do_sample"):
            defaults["temperature"] = 0.0
        if "max_new_tokens" in file:
            defaults["max_tokens"] = file.integer("max_new_tokens")
        _create_params(defaults, file.source)

    for name, value in (overrides or {}).items():
        if name not in _KEYS_OF_OVERRIDES:
            raise EngineError(f"override_generation_config has {name!r}; it takes {', '.join(_KEYS_OF_OVERRIDES)}")
        defaults["max_tokens" if name == "max_new_tokens" else name] = value
    return _create_params(defaults, "override_generation_config")


def _create_params(values: Mapping[str, Any], source: str) -> SamplingParams:
    try:
        return SamplingParams(**values)
    except EngineError as error:
        raise EngineError(f"{source}: {error}") from None
