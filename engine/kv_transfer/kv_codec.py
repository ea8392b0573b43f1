"""Turns KV pages into the bytes that a prefill node sends, and back; and lists what two nodes must agree on."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.config import CacheGroup, CacheLayout
from engine.program.backend import Backend, KVRows
from engine.program.step import PageTables
from engine.worker.model_runner import EngineConfig, ModelRunner

_MAX_VALUE_CHARS = 80  # a longer value in a fingerprint is abbreviated
_MAX_NAMED_DIFFERENCES = 3


class PromptSpan(NamedTuple):
    """Positions `start` to `stop` of a prompt. `start` is the beginning of a page."""

    start: int
    stop: int
    prompt_length: int


@dataclass(frozen=True)
class _GroupCache:
    """The layers of one model that are in one cache group."""

    backend: Backend
    layout: CacheLayout
    group: CacheGroup
    whole_pages_only: bool  # a draft model lags by up to a page, so the partial last page is not sent

    def positions(self, span: PromptSpan) -> range:
        """Returns the positions that are sent. Of a sliding window, the decode node needs only the prompt's last."""
        block_size = self.layout.block_size
        first_needed = self.group.first_needed_page(span.prompt_length - 1, block_size) * block_size
        stop = span.stop - span.stop % block_size if self.whole_pages_only else span.stop
        return range(max(span.start, first_needed), stop)

    def pages(self, tables: PageTables, positions: range) -> list[int]:
        first, end = positions.start // self.layout.block_size, self.layout.pages_for(positions.stop)
        return tables[self.group][first:end].tolist()


class KVCodec:
    """Covers the model's layers, the MTP layer among them, and a draft model's layers.

    The bytes of a span are ordered by model, then by cache group, then by layer, and then by position.
    """

    def __init__(self, engine_config: EngineConfig, backend: Backend, digest: str, draft: ModelRunner | None) -> None:
        options = engine_config.options
        self._caches = _group_caches(engine_config, backend, whole_pages_only=False)
        method = "mtp" if options.uses_mtp else "ngram or none"
        self.fingerprint = {
            "speculative_config's method": "draft_model" if draft else method,
            "block_size": str(options.block_size),
            "kv_cache_dtype": options.kv_dtype,
            "dtype": options.dtype,
            "quantization": options.quantization or "none",
            **_fingerprint_of("the model's", engine_config, digest),
        }
        if options.kv_dtype == "fp8":
            self.fingerprint["the fp8 cache's scaling"] = "by each layer's bound"
        if draft:
            self._caches += _group_caches(draft.engine_config, draft.backend, whole_pages_only=True)
            self.fingerprint |= _fingerprint_of("the draft model's", draft.engine_config, draft.weights_digest())
        # The size of one token in every layer. Tokens outside a sliding window take less.
        self.max_token_bytes = sum(cache.layout.token_bytes(cache.group) for cache in self._caches)

    def size(self, span: PromptSpan) -> int:
        """Returns the number of bytes that are sent for `span`."""
        return sum(len(positions) * cache.layout.token_bytes(cache.group) for cache, positions in self._parts(span))

    def read(self, tables: PageTables, span: PromptSpan) -> list[KVRows]:
        rows: list[KVRows] = []
        for cache, positions in self._parts(span):
            rows += cache.backend.read_kv(cache.pages(tables, positions), len(positions), cache.group)
        return rows

    def write(self, tables: PageTables, span: PromptSpan, data: bytearray) -> None:
        """Stores `data`, which is the concatenation of the arrays that `read` returned on the prefill node."""
        offset = 0
        for cache, positions in self._parts(span):
            rows = []
            for layer in cache.layout.layers_in(cache.group):
                size = len(positions) * cache.layout.layers[layer].row_bytes
                rows.append(np.frombuffer(data, np.uint8, size, offset).reshape(len(positions), -1))
                offset += size
            cache.backend.write_kv(cache.pages(tables, positions), rows, cache.group)

    def _parts(self, span: PromptSpan) -> Iterator[tuple[_GroupCache, range]]:
        for cache in self._caches:
            if positions := cache.positions(span):
                yield cache, positions


def describe_mismatch(prefill: Mapping[str, str], decode: Mapping[str, str]) -> str | None:
    """Returns an error message if the fingerprints of two nodes differ."""
    differences = []
    for name in {**prefill, **decode}:
        on_prefill, on_decode = prefill.get(name, "absent"), decode.get(name, "absent")
        if on_prefill != on_decode:
            differences.append(f"{name} is {on_prefill} on the prefill node and {on_decode} on the decode node")
    if not differences:
        return None
    message = f"the nodes cannot share KV: {'; '.join(differences[:_MAX_NAMED_DIFFERENCES])}"
    num_unnamed = len(differences) - _MAX_NAMED_DIFFERENCES
    return f"{message}; and {num_unnamed} more" if num_unnamed > 0 else message


def _group_caches(engine_config: EngineConfig, backend: Backend, *, whole_pages_only: bool) -> list[_GroupCache]:
    layout = engine_config.layout(engine_config.plan())
    return [_GroupCache(backend, layout, group, whole_pages_only) for group in layout.groups]


def _fingerprint_of(whose: str, engine_config: EngineConfig, digest: str) -> dict[str, str]:
    fingerprint = {}
    for key, value in engine_config.config.values.items():
        is_metadata = key == "transformers_version" or key.startswith("_")
        if value is not None and not is_metadata:
            fingerprint[f"{whose} {key}"] = _abbreviate(json.dumps(value, sort_keys=True))
    for layer, row in enumerate(engine_config.layout(engine_config.plan()).layers):
        fingerprint[f"{whose} cache row in layer {layer}"] = f"{row.width} x {row.dtype}"
    fingerprint[f"the digest of {whose} weights"] = digest
    return fingerprint


def _abbreviate(text: str) -> str:
    if len(text) <= _MAX_VALUE_CHARS:
        return text
    return f"{text[: _MAX_VALUE_CHARS // 2]}... ({hashlib.sha256(text.encode()).hexdigest()[:16]})"
