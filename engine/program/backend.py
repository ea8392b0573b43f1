"""What a backend is given, and what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from engine.program.ops import Program
from engine.program.step import Chunk, Draw
from engine.program.weights import StoredDtype, Weights
from engine.spec import CacheLayout, StepBudget


@dataclass(frozen=True)
class Setup:
    program: Program
    budget: StepBudget
    dtype: str  # "auto" keeps each matrix as stored
    quantization: str | None
    threads: int


class Backend(Protocol):
    """Creating one needs no weights, so that a model that cannot fit is refused before they are downloaded."""

    name: str
    buffer_bytes: int

    def weight_bytes(self, stored: StoredDtype) -> int:
        """What the weights will take once loaded."""

    def device_memory(self) -> int | None:
        """In bytes, or None for a backend that uses the host's."""

    def load(self, weights: Weights, layout: CacheLayout, pages: int, advance: Callable[[float], None]) -> None:
        """Reads the weights and sets up the cache. Calls `advance` with each share of the work done."""

    def step(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> list[int]:
        """Runs the program, and returns each draw's token."""

    def logits(self, row: int) -> NDArray[np.float32]:
        """A row of the last step's logits, valid until the next step."""

    def close(self) -> None: ...
