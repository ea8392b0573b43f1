"""Runs the ranks as child processes on this host. This module is also each child's entry point.

Nothing outlives the engine, even if it is killed: the shared memory is an anonymous file, and a rank exits when the
pipe on its standard input closes.
"""

import fcntl
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, BinaryIO

from engine.config.errors import BackendFailure
from engine.distributed.executor import PEER_DEATH_WAIT_SECONDS, WorkerFailure, execute_call
from engine.distributed.exit_status import describe_exit
from engine.distributed.worker import Worker
from engine.worker.model_runner import Placement

_EXIT_WAIT_SECONDS = 5  # how long to wait for the exit status of a rank whose connection has closed


class MultiprocExecutor:
    """Sends calls to each rank over its own connection. One thread for each rank waits for that process to exit."""

    def __init__(self, num_ranks: int) -> None:
        self.placements = [
            Placement(rank, ranks_on_host=num_ranks, gpu_index=rank, local_rank=rank) for rank in range(num_ranks)
        ]
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._shutdown_lock = threading.Lock()
        self._has_shut_down = threading.Event()
        self._shutdown_reason = ""
        with _anonymous_file() as shared_memory:
            self.shared_file: int | None = shared_memory.fileno()  # the ranks inherit it under the same number
            try:
                for _ in range(num_ranks):
                    self._start_rank(shared_memory.fileno())
            except OSError as error:
                self.close()
                raise BackendFailure(f"rank {len(self._processes)} could not be started: {error}") from None
        for rank, process in enumerate(self._processes):
            threading.Thread(target=self._monitor_rank, args=(rank, process), daemon=True).start()

    def call_workers(self, calls: Mapping[int, bytes]) -> list[Any]:
        try:
            for rank, call in calls.items():
                self._connections[rank].send_bytes(call)
            return self._receive_results(list(calls))
        except (EOFError, OSError) as error:
            if self._has_shut_down.wait(_EXIT_WAIT_SECONDS):
                raise BackendFailure(self._shutdown_reason) from None
            raise BackendFailure(f"the connection to a rank was lost: {error}") from None

    def close(self) -> None:
        self._shut_down("the ranks have been closed")
        for process in self._processes:
            process.wait()
            assert process.stdin
            process.stdin.close()

    def _receive_results(self, ranks: list[int]) -> list[Any]:
        """Reads the results as they arrive, since the other ranks may be blocked by one that has failed."""
        results: dict[int, Any] = {}
        pending_ranks = {self._connections[rank]: rank for rank in ranks}
        while pending_ranks:
            connection = wait(pending_ranks)[0]
            assert isinstance(connection, Connection)
            rank = pending_ranks.pop(connection)
            result = connection.recv()
            if isinstance(result, WorkerFailure):
                if not result.is_bad_input and self._has_shut_down.wait(PEER_DEATH_WAIT_SECONDS):
                    raise BackendFailure(self._shutdown_reason)
                raise result.to_exception(rank)
            results[rank] = result
        return [results[rank] for rank in ranks]

    def _start_rank(self, shared_memory_fd: int) -> None:
        parent_end, child_end = Pipe()
        self._connections.append(parent_end)
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))  # the child must import this copy of the engine
        with child_end:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child_end.fileno())],
                env=os.environ | {"PYTHONPATH": python_path},
                stdin=subprocess.PIPE,
                stdout=2,  # what a library prints goes to standard error, so that it cannot mix with generated text
                pass_fds=(child_end.fileno(), shared_memory_fd),
                start_new_session=True,  # Ctrl-C interrupts a request, and must not reach the ranks
            )
        self._processes.append(process)

    def _monitor_rank(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        status = process.wait()
        self._shut_down(f"rank {rank} (process {process.pid}) {describe_exit(status)}")

    def _shut_down(self, reason: str) -> None:
        """Kills all ranks, which would otherwise wait for a dead peer for ever. Only the first reason is kept."""
        with self._shutdown_lock:
            if self._has_shut_down.is_set():
                return
            self._shutdown_reason = reason
            self._has_shut_down.set()
            for process in self._processes:
                process.kill()


def _anonymous_file() -> BinaryIO:
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("engine-ranks"), "r+b")
    return tempfile.TemporaryFile()


def _exit_when_stdin_closes() -> None:
    """Makes this process exit as soon as the engine's process has gone.

    On Linux, the closed pipe raises SIGIO, which ends the process even while native code holds the GIL. Elsewhere, a
    thread that is blocked on the pipe ends it.
    """
    stdin_fd = 0
    fcntl.fcntl(stdin_fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(stdin_fd, fcntl.F_SETFL, fcntl.fcntl(stdin_fd, fcntl.F_GETFL) | os.O_ASYNC)

    def wait_and_exit() -> None:
        os.read(stdin_fd, 1)
        os._exit(0)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def _run_worker(connection: Connection) -> None:
    _exit_when_stdin_closes()
    worker = Worker()
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(execute_call(worker, connection.recv_bytes()))


if __name__ == "__main__":
    _run_worker(Connection(int(sys.argv[1])))
