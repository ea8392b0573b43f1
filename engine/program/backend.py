"""What a backend is given, and what it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from socket import socket
from typing import Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray

from engine.config import CacheGroup, CacheLayout, StepBudget
from engine.program.ops import Matrix, Program
from engine.program.step import Chunk, SampleRequest
from engine.program.weights import StoredDtype, Weights

# [tokens, bytes] of one layer's KV, as stored. Whatever a backend's order within a page, a row here has each KV head's
# key and then its value, or is MLA's one row.
KVRows = NDArray[np.uint8]


@dataclass(frozen=True)
class BackendConfig:
    program: Program
    budget: StepBudget
    dtype: str  # "auto" keeps each matrix as stored
    quantization: str | None
    threads: int
    layout: CacheLayout
    max_length: int  # no sequence is longer
    fp8_block: tuple[int, int] | None  # the rows and columns that share a scale, in a block-FP8 checkpoint
    rank: int
    gpu_index: int  # how many cards past the device's own this rank's lies


@dataclass(frozen=True)
class Rendezvous:
    """How a rank finds the others."""

    rank: int
    ranks: int
    host: str  # the first rank listens here,
    port: int
    key: bytes  # for those who know this
    shared_file: int | None  # the descriptor of an empty file that all have open, if they share a host


class Backend(Protocol):
    """What the step loop runs a model on: one rank's backend, or all ranks' together."""

    name: str
    supports_async: bool  # whether it is an AsyncBackend

    def step(self, chunks: Sequence[Chunk], sample_requests: Sequence[SampleRequest]) -> list[int]:
        """Runs the model, and returns each draw's token."""

    def draft(
        self, chunks: Sequence[Chunk], rows: Sequence[int], sample_requests: Sequence[SampleRequest]
    ) -> list[int]:
        """Runs the MTP layer as `step` runs the model. `rows` names a hidden state for each of its tokens.

        A step leaves a state for each of its tokens, and a draft one for each of its logit rows.
        """

    def sample(self, sample_requests: Sequence[SampleRequest]) -> list[int]:
        """More draws from the last step's logits."""

    def logits(self, row: int) -> NDArray[np.float32]:
        """A row of the last step's logits, valid until the next step."""

    def read_kv(self, pages: Sequence[int], tokens: int, group: CacheGroup | None = None) -> list[KVRows]:
        """Returns a copy of the first `tokens` rows of these pages, for each layer of `group` or else of the model."""

    def write_kv(self, pages: Sequence[int], rows: Sequence[KVRows], group: CacheGroup | None = None) -> None:
        """The inverse of `read_kv`. Only the last page may be left short."""

    def close(self) -> None: ...


class AsyncBackend(Backend, Protocol):
    """An accelerator's: a step runs while the host does something else, and each wait for a result is costly.

    It honours `SampleRequest.draft_token`. A token in a chunk or a sample request may be `~i`, which stands for the
    result of sample request i of the step before.
    """

    def begin(self, chunks: Sequence[Chunk], sample_requests: Sequence[SampleRequest]) -> int:
        """Queues a step, and gives a ticket that is good until two more have begun."""

    def finish(self, ticket: int) -> list[int]:
        """Waits for what `step` would have given."""


def is_async(backend: Backend) -> TypeGuard[AsyncBackend]:
    return backend.supports_async


class RankBackend(Backend, Protocol):
    """Creating one needs no weights, so that a model that cannot fit is refused before they are downloaded."""

    device: str
    buffer_bytes: int

    def weight_bytes(self, stored: StoredDtype) -> int:
        """What the weights will take once loaded."""

    def device_memory(self) -> int | None:
        """What is free, in bytes, or None for a backend that uses the host's."""

    def join(self, rendezvous: Rendezvous, listener: socket | None) -> None:
        """All ranks call this together. The first is given the socket that listens at the meeting's address."""

    def load(self, weights: Weights, pool_sizes: Mapping[CacheGroup, int], advance: Callable[[float], None]) -> None:
        """Reads the weights and sets up the cache. Calls `advance` with each share of the work done."""

    def matrix(self, matrix: Matrix) -> NDArray[np.float32]:
        """The loaded values of one of the program's matrices, which must not be gated."""
