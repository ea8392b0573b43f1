"""The object that receives the engine's calls in a rank's process, whichever executor started that process."""

import socket
from collections.abc import Mapping

from engine.config import CacheGroup
from engine.distributed.batch_delta import BatchDecoder, BatchDelta, SampleDelta
from engine.program.backend import RankBackend, Rendezvous, is_async
from engine.worker.model_runner import EngineConfig, ModelRunner, Placement


class Worker:
    """The root of the attribute paths that calls name, such as "execute" or "backend.logits"."""

    runner: ModelRunner
    backend: RankBackend

    def __init__(self) -> None:
        self._listener: socket.socket | None = None
        self._decoder = BatchDecoder()

    def open(self, engine_config: EngineConfig, placement: Placement) -> tuple[str, bool]:
        """Creates the rank's backend, and returns its `name` and `supports_async`."""
        self.runner = ModelRunner(engine_config, placement)
        self.backend = self.runner.backend
        return self.backend.name, self.backend.supports_async

    def ping(self) -> None:
        """Does nothing. The reply shows that the rank is alive."""

    def listen(self, host: str) -> int:
        """Opens the first rank's socket, to which the other ranks will connect, and returns its port."""
        self._listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        return int(self._listener.getsockname()[1])

    def join(self, rendezvous: Rendezvous) -> None:
        """Connects this rank's backend to those of the other ranks."""
        self.backend.join(rendezvous, self._listener)
        if self._listener:
            self._listener.close()

    def load(self, pool_sizes: Mapping[CacheGroup, int]) -> None:
        self.runner.load(pool_sizes, advance=lambda _: None)

    def execute(self, delta: BatchDelta) -> list[int]:
        return self.backend.execute(delta.program, self._decoder.decode_batch(delta))

    def begin(self, delta: BatchDelta) -> int:
        assert is_async(self.backend), "the engine core begins a batch only on a backend that can queue it"
        return self.backend.begin(delta.program, self._decoder.decode_batch(delta))

    def sample(self, delta: SampleDelta) -> list[int]:
        return self.backend.sample(self._decoder.decode_sampling(delta))
