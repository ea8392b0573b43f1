"""SpeculativeConfig: a checked `speculative_config`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.config.errors import EngineError, check_choice
from engine.config.json_config import JsonConfig

MAX_DRAFTS = 64
_MAX_LOOKUP = 64
_COMMON_KEYS = "method", "num_speculative_tokens", "adaptive"
_OWN_KEYS = {"mtp": (), "ngram": ("prompt_lookup_min", "prompt_lookup_max"), "draft_model": ("model", "revision")}


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str
    num_speculative_tokens: int
    adaptive: bool  # may draft fewer tokens where that is faster
    model: str | None
    revision: str | None
    lookup: range  # the lengths of the n-grams to look for

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "SpeculativeConfig":
        plain = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in values.items()}
        config = JsonConfig(plain, "speculative_config")
        method = config.text("method", "draft_model" if "model" in config else None)
        check_choice(config.name("method"), method, _OWN_KEYS)
        known = *_COMMON_KEYS, *_OWN_KEYS[method]
        for key in plain:
            if key not in known and not (key == "model" and key not in config):
                raise EngineError(
                    f"speculative_config has the key {key!r}; the method {method} takes {', '.join(known)}"
                )
        longest = config.integer(
            "prompt_lookup_max", max(config.integer("prompt_lookup_min", 1), 8), maximum=_MAX_LOOKUP
        )
        return cls(
            method=method,
            num_speculative_tokens=config.integer("num_speculative_tokens", 3, maximum=MAX_DRAFTS),
            adaptive=config.flag("adaptive", True),
            model=config.text("model") if method == "draft_model" else None,
            revision=config.text("revision") if "revision" in config else None,
            lookup=range(config.integer("prompt_lookup_min", min(2, longest), maximum=longest), longest + 1),
        )
