"""What a way of starting ranks must give, and how a rank's error travels."""

import pickle
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from engine.runtime.rank import Seat
from engine.runtime.ranks.worker import Worker
from engine.spec.errors import BackendFailure, EngineError

# A rank whose peer has died fails too. So an error waits this long for a death that would explain it.
BLAME_SECONDS = 1.0


class Crew(Protocol):
    seats: list[Seat]
    shared_file: int | None  # as in a Meeting

    def ask(self, requests: Mapping[int, bytes]) -> list[Any]:
        """Has each rank `answer` its request, and raises as soon as one fails or any rank dies."""

    def close(self) -> None:
        """Ends every rank, whatever it is doing. Any thread may call it, and more than once."""


class Failure(NamedTuple):
    """Text, because an exception may not survive pickling."""

    refused: bool  # the input was bad, and the rank is not at fault
    message: str
    trace: str

    def error(self, rank: int) -> Exception:
        if self.refused:
            return EngineError(f"rank {rank}: {self.message}")
        error = BackendFailure(f"rank {rank} failed: {self.message}")
        error.add_note(self.trace)
        return error


def request(method: str, *arguments: object) -> bytes:
    """A call of one of Worker's methods. It only ever travels from the engine to its own ranks."""
    return pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)


def answer(worker: Worker, request: bytes) -> Any:
    try:
        method, arguments = pickle.loads(request)
        return getattr(worker, method)(*arguments)
    except EngineError as error:
        return Failure(True, str(error), "")
    except Exception as error:
        return Failure(False, f"{type(error).__name__}: {error}", traceback.format_exc())
