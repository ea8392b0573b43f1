"""What crosses between two nodes, the rows of every cache, and what the nodes must agree on for it to mean the same."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from engine.config import CacheLayout
from engine.program.backend import Backend, KVRows
from engine.worker.model_runner import EngineConfig, ModelRunner

_LONGEST_FACT = 80  # characters
_NAMED_DIFFERENCES = 3


@dataclass(frozen=True)
class _Cache:
    backend: Backend
    layout: CacheLayout
    granule: int  # it lags by less than this many tokens, so only multiples cross

    def tokens_of(self, tokens: int) -> int:
        return tokens - tokens % self.granule


class KVCodec:
    """The model's layers, the MTP layer among them, and a draft model's. Each run of tokens begins a page."""

    def __init__(self, engine_config: EngineConfig, backend: Backend, digest: str, draft: ModelRunner | None) -> None:
        options = engine_config.options
        self._caches = [_Cache(backend, engine_config.layout(engine_config.plan()), 1)]
        method = "draft_model" if draft else "mtp" if options.drafts_by_mtp else "ngram or none"
        self.fingerprint = {
            "speculative_config's method": method,
            "block_size": str(options.block_size),
            "kv_cache_dtype": options.kv_dtype,
            "dtype": options.dtype,
            "quantization": options.quantization or "none",
            **_fingerprint_of("the model's", engine_config, digest),
        }
        if options.kv_dtype == "fp8":
            self.fingerprint["the fp8 cache's scaling"] = "by each layer's bound"
        if draft:
            own = draft.engine_config
            self._caches.append(_Cache(draft.backend, own.layout(own.plan()), options.block_size))
            self.fingerprint |= _fingerprint_of("the draft model's", own, draft.weights_digest())

    def size(self, tokens: int) -> int:
        return sum(cache.tokens_of(tokens) * row.row_bytes for cache in self._caches for row in cache.layout.layers)

    def read(self, pages: Sequence[int], tokens: int) -> list[KVRows]:
        found: list[KVRows] = []
        for cache in self._caches:
            if count := cache.tokens_of(tokens):
                found += cache.backend.read_kv(pages[: cache.layout.pages_for(count)], count)
        return found

    def write(self, pages: Sequence[int], tokens: int, data: bytearray) -> None:
        """`data` is what `read` gave, end to end."""
        rest = np.frombuffer(data, np.uint8)
        for cache in self._caches:
            if count := cache.tokens_of(tokens):
                *layers, rest = np.split(rest, np.cumsum([count * row.row_bytes for row in cache.layout.layers]))
                cache.backend.write_kv(
                    pages[: cache.layout.pages_for(count)], [own.reshape(count, -1) for own in layers]
                )


def describe_mismatch(prefill: Mapping[str, str], decode: Mapping[str, str]) -> str | None:
    pairs = {name: (prefill.get(name, "absent"), decode.get(name, "absent")) for name in {**prefill, **decode}}
    differences = [
        f"{name} is {one} on the prefill node and {other} on the decode node"
        for name, (one, other) in pairs.items()
        if one != other
    ]
    if not differences:
        return None
    more = f"; and {count} more" if (count := len(differences[_NAMED_DIFFERENCES:])) else ""
    return f"the nodes cannot share KV: {'; '.join(differences[:_NAMED_DIFFERENCES])}{more}"


def _fingerprint_of(whose: str, engine_config: EngineConfig, digest: str) -> dict[str, str]:
    config, layers = engine_config.config, engine_config.layout(engine_config.plan()).layers
    keys = (key for key in config.values if key in config and key != "transformers_version" and not key.startswith("_"))
    return {
        **{f"{whose} {key}": _brief(json.dumps(config.values[key], sort_keys=True)) for key in keys},
        **{f"{whose} cache row in layer {index}": f"{row.width} x {row.dtype}" for index, row in enumerate(layers)},
        f"the digest of {whose} weights": digest,
    }


def _brief(text: str) -> str:
    if len(text) <= _LONGEST_FACT:
        return text
    return f"{text[: _LONGEST_FACT // 2]}... ({hashlib.sha256(text.encode()).hexdigest()[:16]})"
