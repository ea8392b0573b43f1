"""What a way of starting ranks must give, and how a rank's error travels."""

import pickle
import traceback
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from engine.config.errors import BackendFailure, EngineError
from engine.distributed.worker import Worker
from engine.worker.model_runner import Placement

# A rank whose peer has died fails too. So an error waits this long for a death that would explain it.
PEER_DEATH_WAIT_SECONDS = 1.0


class Executor(Protocol):
    placements: list[Placement]
    shared_file: int | None  # as in a Rendezvous

    def call_workers(self, requests: Mapping[int, bytes]) -> list[Any]:
        """Has each rank run its call with `execute_call`, and raises as soon as one fails or any rank dies."""

    def close(self) -> None:
        """Ends every rank, whatever it is doing. Any thread may call it, and more than once."""


class WorkerFailure(NamedTuple):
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


def encode_call(method: str, *arguments: object) -> bytes:
    """Serialises a call of `method`, an attribute path from Worker. Only the engine's own ranks ever unpickle it."""
    return pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)


def execute_call(worker: Worker, call: bytes) -> Any:
    try:
        method, arguments = pickle.loads(call)
        return attrgetter(method)(worker)(*arguments)
    except EngineError as error:
        return WorkerFailure(True, str(error), "")
    except Exception as error:
        return WorkerFailure(False, f"{type(error).__name__}: {error}", traceback.format_exc())
