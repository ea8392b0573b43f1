"""Parses and checks the `speculative_config` option."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.config.errors import EngineError, check_choice
from engine.config.json_config import JsonConfig

MAX_DRAFTS = 64
_DEFAULT_DRAFTS = 3
_MAX_NGRAM_LENGTH = 64
_DEFAULT_SHORTEST_NGRAM = 2
_DEFAULT_LONGEST_NGRAM = 8

_COMMON_KEYS = ("method", "num_speculative_tokens", "adaptive")
_KEYS_BY_METHOD = {
    "mtp": (),
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("model", "revision"),
}


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str
    num_speculative_tokens: int
    adaptive: bool  # whether the engine may draft fewer tokens where that is faster
    model: str | None  # the draft model's folder or hub name
    revision: str | None  # the draft model's revision
    ngram_lengths: range  # from prompt_lookup_min to prompt_lookup_max

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "SpeculativeConfig":
        json_values = dict(values)
        for key, value in values.items():
            if isinstance(value, os.PathLike):
                json_values[key] = os.fspath(value)
        config = JsonConfig(json_values, "speculative_config")

        implied_method = "draft_model" if "model" in config else None
        method = config.text("method", implied_method)
        if method.endswith("_mtp"):  # vLLM has a name for each family's MTP layer, such as deepseek_mtp
            method = "mtp"
        check_choice(config.name("method"), method, _KEYS_BY_METHOD)
        _check_keys(config, method)
        return cls(
            method=method,
            num_speculative_tokens=config.integer("num_speculative_tokens", _DEFAULT_DRAFTS, maximum=MAX_DRAFTS),
            adaptive=config.flag("adaptive", True),
            model=config.text("model") if method == "draft_model" else None,
            revision=config.text("revision") if "revision" in config else None,
            ngram_lengths=_read_ngram_lengths(config),
        )


def _check_keys(config: JsonConfig, method: str) -> None:
    """Refuses a key that the method does not use. Every method accepts `"model": null`."""
    known_keys = (*_COMMON_KEYS, *_KEYS_BY_METHOD[method])
    for key, value in config.values.items():
        is_null_model = key == "model" and value is None
        if key not in known_keys and not is_null_model:
            raise EngineError(
                f"speculative_config has the key {key!r}; the method {method} takes {', '.join(known_keys)}"
            )


def _read_ngram_lengths(config: JsonConfig) -> range:
    """Returns the n-gram lengths to look up. If only one end is given, the other's default moves to fit it."""
    default_longest = max(config.integer("prompt_lookup_min", 1), _DEFAULT_LONGEST_NGRAM)
    longest = config.integer("prompt_lookup_max", default_longest, maximum=_MAX_NGRAM_LENGTH)
    shortest = config.integer("prompt_lookup_min", min(_DEFAULT_SHORTEST_NGRAM, longest), maximum=longest)
    return range(shortest, longest + 1)
