"""What a rank's process does when it is called, whoever started it."""

import socket
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.program.backend import Meeting, Rows, queues
from engine.program.step import Chunk, Draw
from engine.runtime.rank import Blueprint, Rank, Seat
from engine.runtime.sizing import Needs


class Worker:
    def __init__(self) -> None:
        self._listener: socket.socket | None = None

    def open(self, blueprint: Blueprint, seat: Seat) -> tuple[str, bool]:
        self._rank = Rank(blueprint, seat)
        return self._rank.backend.name, self._rank.backend.queues

    def ping(self) -> None:
        """To answer is enough."""

    def needs(self) -> list[Needs]:
        return self._rank.needs()

    def fetch(self) -> list[Needs]:
        return self._rank.fetch()

    def stored_head_differs(self) -> bool:
        return self._rank.stored_head_differs()

    def listen(self, host: str) -> int:
        self._listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        return int(self._listener.getsockname()[1])

    def join(self, meeting: Meeting) -> None:
        self._rank.backend.join(meeting, self._listener)
        if self._listener:
            self._listener.close()

    def load(self, pages: int) -> None:
        self._rank.load(pages, lambda _: None)

    def step(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> list[int]:
        return self._rank.backend.step(chunks, draws)

    def begin(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> int:
        backend = self._rank.backend
        assert queues(backend)
        return backend.begin(chunks, draws)

    def finish(self, ticket: int) -> list[int]:
        backend = self._rank.backend
        assert queues(backend)
        return backend.finish(ticket)

    def draft(self, chunks: Sequence[Chunk], rows: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        return self._rank.backend.draft(chunks, rows, draws)

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        return self._rank.backend.sample(draws)

    def logits(self, row: int) -> NDArray[np.float32]:
        return self._rank.backend.logits(row)

    def read_kv(self, pages: Sequence[int], tokens: int) -> list[Rows]:
        return self._rank.backend.read_kv(pages, tokens)

    def write_kv(self, pages: Sequence[int], rows: Sequence[Rows]) -> None:
        self._rank.backend.write_kv(pages, rows)

    def weights_digest(self) -> str:
        return self._rank.weights_digest()
