"""The interface of an executor, which starts the ranks, and the encoding of the calls and errors that it carries."""

import pickle
import traceback
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from engine.config.errors import BackendFailure, EngineError
from engine.distributed.worker import Worker
from engine.worker.model_runner import Placement

# When a rank dies, its peers fail too. Before reporting a rank's error, an executor waits this long for such a death,
# which would be the real cause.
PEER_DEATH_WAIT_SECONDS = 1.0


class Executor(Protocol):
    placements: list[Placement]
    shared_file: int | None  # the file descriptor of the ranks' shared memory, if they have one; see Rendezvous

    def call_workers(self, calls: Mapping[int, bytes]) -> list[Any]:
        """Sends each rank in `calls` its encoded call, and returns the results in the same order.

        It raises as soon as a call fails or any rank dies.
        """

    def close(self) -> None:
        """Ends every rank, even in the middle of a call. Any thread may call this method, and more than once."""


class WorkerFailure(NamedTuple):
    """An exception that a rank raised. It is sent as text, because an exception may not survive pickling."""

    is_bad_input: bool  # the exception was an EngineError, so the rank is not at fault
    message: str
    traceback: str

    def to_exception(self, rank: int) -> Exception:
        if self.is_bad_input:
            return EngineError(f"rank {rank}: {self.message}")
        error = BackendFailure(f"rank {rank} failed: {self.message}")
        error.add_note(self.traceback)
        return error


def encode_call(method: str, *arguments: object) -> bytes:
    """Serialises a call of `method`, an attribute path from Worker. Only the engine's own ranks ever unpickle it."""
    return pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)


def execute_call(worker: Worker, call: bytes) -> Any:
    """Runs an encoded call in a rank's process, and returns its result or a WorkerFailure."""
    try:
        method, arguments = pickle.loads(call)
        return attrgetter(method)(worker)(*arguments)
    except EngineError as error:
        return WorkerFailure(is_bad_input=True, message=str(error), traceback="")
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        return WorkerFailure(is_bad_input=False, message=message, traceback=traceback.format_exc())
