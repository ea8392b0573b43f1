"""What a rank's process does when it is called, whoever started it."""

import socket
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from engine.config import CacheGroup
from engine.program.backend import KVRows, Rendezvous, is_async
from engine.program.step import Chunk, SampleRequest
from engine.worker.model_runner import EngineConfig, ModelRunner, Placement
from engine.worker.sizing import MemoryRequirement


class Worker:
    def __init__(self) -> None:
        self._listener: socket.socket | None = None

    def open(self, engine_config: EngineConfig, placement: Placement) -> tuple[str, bool]:
        self._runner = ModelRunner(engine_config, placement)
        return self._runner.backend.name, self._runner.backend.supports_async

    def ping(self) -> None:
        """To answer is enough."""

    def memory_requirements(self) -> list[MemoryRequirement]:
        return self._runner.memory_requirements()

    def fetch_weights(self) -> list[MemoryRequirement]:
        return self._runner.fetch_weights()

    def stored_head_differs(self) -> bool:
        return self._runner.stored_head_differs()

    def listen(self, host: str) -> int:
        self._listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        return int(self._listener.getsockname()[1])

    def join(self, rendezvous: Rendezvous) -> None:
        self._runner.backend.join(rendezvous, self._listener)
        if self._listener:
            self._listener.close()

    def load(self, pool_sizes: Mapping[CacheGroup, int]) -> None:
        self._runner.load(pool_sizes, lambda _: None)

    def step(self, chunks: Sequence[Chunk], sample_requests: Sequence[SampleRequest]) -> list[int]:
        return self._runner.backend.step(chunks, sample_requests)

    def begin(self, chunks: Sequence[Chunk], sample_requests: Sequence[SampleRequest]) -> int:
        backend = self._runner.backend
        assert is_async(backend)
        return backend.begin(chunks, sample_requests)

    def finish(self, ticket: int) -> list[int]:
        backend = self._runner.backend
        assert is_async(backend)
        return backend.finish(ticket)

    def draft(
        self, chunks: Sequence[Chunk], rows: Sequence[int], sample_requests: Sequence[SampleRequest]
    ) -> list[int]:
        return self._runner.backend.draft(chunks, rows, sample_requests)

    def sample(self, sample_requests: Sequence[SampleRequest]) -> list[int]:
        return self._runner.backend.sample(sample_requests)

    def logits(self, row: int) -> NDArray[np.float32]:
        return self._runner.backend.logits(row)

    def read_kv(self, pages: Sequence[int], tokens: int, group: CacheGroup | None = None) -> list[KVRows]:
        return self._runner.backend.read_kv(pages, tokens, group)

    def write_kv(self, pages: Sequence[int], rows: Sequence[KVRows], group: CacheGroup | None = None) -> None:
        self._runner.backend.write_kv(pages, rows, group)

    def weights_digest(self) -> str:
        return self._runner.weights_digest()
