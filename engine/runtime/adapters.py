"""Loads the LoRA adapters that requests name, and frees those that have gone unused."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

from engine.config import EngineError
from engine.config.lora import LoRARequest
from engine.program.backend import Backend
from engine.program.lora import LoraAdapter
from engine.program.step import NO_ADAPTER
from engine.scheduling.sequence import TokenSequence
from engine.weights.peft import read_adapter
from engine.worker.model_runner import EngineConfig

MAX_IDLE_ADAPTERS = 8


class _LoadedAdapter(NamedTuple):
    id: int  # is never used again, so the prefix cache cannot confuse the pages of two adapters
    factors: LoraAdapter


class AdapterRegistry:
    """Keeps every adapter that is pinned or in use, and the MAX_IDLE_ADAPTERS others that were used last."""

    def __init__(self, engine_config: EngineConfig, backend: Backend) -> None:
        self._engine_config = engine_config
        self._backend = backend
        self._loaded: OrderedDict[LoRARequest, _LoadedAdapter] = OrderedDict()  # least recently used first
        self._pinned: set[LoRARequest] = set()
        self._ids = count(NO_ADAPTER + 1)

    def pin(self, request: LoRARequest) -> None:
        """Loads an adapter for good, as a server does at its start."""
        self._pinned.add(request)
        self.id_of(request, unfinished=())

    def id_of(self, request: LoRARequest | None, unfinished: Iterable[TokenSequence]) -> int:
        """Returns the id by which the backend knows an adapter, which is loaded first if need be."""
        if request is None:
            return NO_ADAPTER
        if request not in self._loaded:
            factors = self._read(request)
            self._free_idle_adapters({sequence.adapter for sequence in unfinished})
            adapter = _LoadedAdapter(next(self._ids), factors)
            self._backend.load_adapter(*adapter)
            self._loaded[request] = adapter
        self._loaded.move_to_end(request)
        return self._loaded[request].id

    def move_to(self, backend: Backend) -> None:
        """Loads the adapters into the backend that has taken the old one's place."""
        self._backend = backend
        for adapter in self._loaded.values():
            backend.load_adapter(*adapter)

    def _read(self, request: LoRARequest) -> LoraAdapter:
        engine_config = self._engine_config
        if not engine_config.options.enable_lora:
            raise EngineError("a LoRA adapter needs an engine that was started with enable_lora")
        names = engine_config.family.names_in_checkpoint(engine_config.config)
        return read_adapter(request.lora_path, engine_config.program(engine_config.plan()), names)

    def _free_idle_adapters(self, ids_in_use: set[int]) -> None:
        """Leaves room for one more."""
        unpinned = (request for request in self._loaded if request not in self._pinned)
        idle = [request for request in unpinned if self._loaded[request].id not in ids_in_use]
        for request in idle[: 1 - MAX_IDLE_ADAPTERS]:
            self._backend.unload_adapter(self._loaded.pop(request).id)
