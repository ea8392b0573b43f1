"""What a backend is given, and what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from socket import socket
from typing import Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray

from engine.program.ops import Matrix, Program
from engine.program.step import Chunk, Draw
from engine.program.weights import StoredDtype, Weights
from engine.spec import CacheLayout, StepBudget

# [tokens, bytes] of one layer's KV, as stored. Whatever a backend's order within a page, a row here has each KV head's
# key and then its value, or is MLA's one row.
Rows = NDArray[np.uint8]


@dataclass(frozen=True)
class Setup:
    program: Program
    budget: StepBudget
    dtype: str  # "auto" keeps each matrix as stored
    quantization: str | None
    threads: int
    layout: CacheLayout
    max_length: int  # no sequence is longer
    fp8_block: tuple[int, int] | None  # the rows and columns that share a scale, in a block-FP8 checkpoint
    rank: int
    card: int  # how many cards past the device's own this rank's lies


@dataclass(frozen=True)
class Meeting:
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
    queues: bool  # whether it is a QueueingBackend

    def step(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> list[int]:
        """Runs the model, and returns each draw's token."""

    def draft(self, chunks: Sequence[Chunk], rows: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        """Runs the MTP layer as `step` runs the model. `rows` names a hidden state for each of its tokens.

        A step leaves a state for each of its tokens, and a draft one for each of its logit rows.
        """

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        """More draws from the last step's logits."""

    def logits(self, row: int) -> NDArray[np.float32]:
        """A row of the last step's logits, valid until the next step."""

    def read_kv(self, pages: Sequence[int], tokens: int) -> list[Rows]:
        """For each layer, a copy of the first `tokens` rows that these pages hold."""

    def write_kv(self, pages: Sequence[int], rows: Sequence[Rows]) -> None:
        """The inverse of `read_kv`. Only the last page may be left short."""

    def close(self) -> None: ...


class QueueingBackend(Backend, Protocol):
    """An accelerator's: a step runs while the host does something else, and each wait for a result is costly.

    It honours `Draw.guess`. A token in a chunk or a draw may be `~i`, which stands for draw i of the step before.
    """

    def begin(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> int:
        """Queues a step, and gives a ticket that is good until two more have begun."""

    def finish(self, ticket: int) -> list[int]:
        """Waits for what `step` would have given."""


def queues(backend: Backend) -> TypeGuard[QueueingBackend]:
    return backend.queues


class RankBackend(Backend, Protocol):
    """Creating one needs no weights, so that a model that cannot fit is refused before they are downloaded."""

    device: str
    buffer_bytes: int

    def weight_bytes(self, stored: StoredDtype) -> int:
        """What the weights will take once loaded."""

    def device_memory(self) -> int | None:
        """What is free, in bytes, or None for a backend that uses the host's."""

    def join(self, meeting: Meeting, listener: socket | None) -> None:
        """All ranks call this together. The first is given the socket that listens at the meeting's address."""

    def load(self, weights: Weights, pages: int, advance: Callable[[float], None]) -> None:
        """Reads the weights and sets up the cache. Calls `advance` with each share of the work done."""

    def matrix(self, matrix: Matrix) -> NDArray[np.float32]:
        """The loaded values of one of the program's matrices, which must not be gated."""
