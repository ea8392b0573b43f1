"""The interface of a backend. Every backend subclasses these protocols, and a group of ranks forwards them by name."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from socket import socket
from typing import Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray

from engine.config import CacheGroup, CacheLayout, StepBudget
from engine.program.lora import LoraAdapter
from engine.program.ops import Matrix, Program
from engine.program.step import Batch, SampleRequest
from engine.program.weights import StoredFormats, WeightSource

# One layer's KV as [tokens, bytes], in the cache's dtype. Whatever a backend's order within a page, a row here has the
# key and then the value of each KV head in turn, or is MLA's one latent row.
KVRows = NDArray[np.uint8]


@dataclass(frozen=True)
class NodeThreads:
    """Those of a rank's threads that run on one NUMA node."""

    num_threads: int
    cpus: tuple[int, ...]  # each of the threads may run on any of these
    node: int | None  # the node's id, or None if `cpus` spans several nodes, so that no memory is placed


@dataclass(frozen=True)
class BackendConfig:
    """All that a backend needs to plan its memory. It includes no weights."""

    program: Program
    budget: StepBudget
    dtype: str  # "auto" keeps each matrix as it is stored
    quantization: str | None  # see config/quantization.py
    threads: int
    layout: CacheLayout
    max_length: int  # no sequence is longer
    rank: int
    gpu_index: int  # the rank uses the GPU that is this many places after the one that the `device` option names
    cache_weights: bool = False  # whether the backend may keep its packed weights on disk for a later start
    int8_attention: bool = False  # whether the backend may multiply distant keys and values in int8
    thread_placement: tuple[NodeThreads, ...] = ()  # if this is empty, the threads may run on any CPU


@dataclass(frozen=True)
class Rendezvous:
    """How a rank finds the other ranks."""

    rank: int
    ranks: int
    host: str  # the address at which the first rank listens
    port: int
    key: bytes  # a rank must show this to the first rank
    shared_file: int | None  # the descriptor of an empty file that all ranks have open, if they are on one host


class Backend(Protocol):
    """What the engine core runs a model on: the backend of a single rank, or a group of ranks."""

    name: str
    supports_async: bool  # whether this is an AsyncBackend

    @abstractmethod
    def execute(self, program: str, batch: Batch) -> list[int]:
        """Runs the subprogram named `program` on a batch, and returns the token of each sample request."""

    @abstractmethod
    def sample(self, sample_requests: Sequence[SampleRequest]) -> list[int]:
        """Samples more tokens from the logits of the last batch."""

    @abstractmethod
    def logits(self, row: int) -> NDArray[np.float32]:
        """Returns a row of the logits of the last batch. It is valid until the next batch."""

    @abstractmethod
    def read_kv(self, pages: Sequence[int], tokens: int, group: CacheGroup | None = None) -> list[KVRows]:
        """Returns a copy of the first `tokens` rows of these pages, for each layer of `group` or else of the model."""

    @abstractmethod
    def write_kv(self, pages: Sequence[int], rows: Sequence[KVRows], group: CacheGroup | None = None) -> None:
        """Stores rows as `read_kv` returns them. They must fill all pages but the last."""

    @abstractmethod
    def load_adapter(self, adapter_id: int, adapter: LoraAdapter) -> None:
        """Makes a LoRA adapter available to chunks with this `adapter`. The program must have room for its updates."""

    @abstractmethod
    def unload_adapter(self, adapter_id: int) -> None:
        """Frees an adapter's memory."""

    @abstractmethod
    def close(self) -> None:
        """Frees the backend's memory, threads and processes."""


class AsyncBackend(Backend, Protocol):
    """The backend of an accelerator: a batch runs while the host does something else, and each wait is costly.

    It honours `SampleRequest.draft_token`. A token in a chunk or a sample request may be `~i`, which stands for the
    result of sample request i of the previous batch.
    """

    @abstractmethod
    def begin(self, program: str, batch: Batch) -> int:
        """Queues what `execute` would run, and returns a handle that is valid until two more batches have begun."""

    @abstractmethod
    def finish(self, handle: int) -> list[int]:
        """Waits for a queued batch, and returns its tokens."""


def is_async(backend: Backend) -> TypeGuard[AsyncBackend]:
    return backend.supports_async


class RankBackend(Backend, Protocol):
    """One rank's backend. Creating it needs no weights, so a model that cannot fit is refused before its download."""

    device: str
    buffer_bytes: int  # the memory of a step's activations
    attends_in_int8: bool = False  # whether BackendConfig.int8_attention has an effect on the loaded model

    @abstractmethod
    def weight_bytes(self, stored: StoredFormats) -> int:
        """Returns the memory that the weights will take once they are loaded."""

    @abstractmethod
    def device_memory(self) -> int | None:
        """Returns the free bytes on the device, or None if the backend uses the host's memory."""

    @abstractmethod
    def join(self, rendezvous: Rendezvous, listener: socket | None) -> None:
        """Connects to the other ranks, which call this at the same time. The first rank gets the listening socket."""

    @abstractmethod
    def load(
        self, weights: WeightSource, pool_sizes: Mapping[CacheGroup, int], advance: Callable[[float], None]
    ) -> None:
        """Reads the weights and sets up the KV cache. It calls `advance` with each fraction of the work it has done."""

    @abstractmethod
    def matrix(self, matrix: Matrix) -> NDArray[np.float32]:
        """Returns the loaded values of one of the program's matrices, which must not be gated."""
