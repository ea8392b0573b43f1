"""Ranks as child processes on this host. Run as a module, this is one of them.

Nothing outlives the engine, however it ends: the shared memory has no name, and a rank exits when the pipe on its
standard input closes.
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

_EXIT_SECONDS = 5  # for a rank that has closed its pipe to be gone


class MultiprocExecutor:
    def __init__(self, count: int) -> None:
        self.placements = [Placement(rank, ranks_on_host=count, gpu_index=rank) for rank in range(count)]
        self._processes: list[subprocess.Popen[bytes]] = []
        self._links: list[Connection] = []
        self._lock, self._death = threading.Lock(), threading.Event()
        self._epitaph = ""
        with _nameless_file() as memory:
            self.shared_file: int | None = memory.fileno()  # the number that it has in the ranks
            try:
                for _ in self.placements:
                    self._start(memory.fileno())
            except OSError as error:
                self.close()
                raise BackendFailure(f"rank {len(self._processes)} could not be started: {error}") from None
        for rank, process in enumerate(self._processes):
            threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()

    def call_workers(self, requests: Mapping[int, bytes]) -> list[Any]:
        answers: dict[int, Any] = {}
        try:
            for rank, request in requests.items():
                self._links[rank].send_bytes(request)
            while waiting := {self._links[rank]: rank for rank in requests if rank not in answers}:
                link = wait(waiting)[0]
                assert isinstance(link, Connection)
                found = answers[waiting[link]] = link.recv()
                if isinstance(found, WorkerFailure):
                    if not found.refused and self._death.wait(PEER_DEATH_WAIT_SECONDS):
                        raise BackendFailure(self._epitaph)
                    raise found.error(waiting[link])
        except (EOFError, OSError) as error:
            raise BackendFailure(
                self._epitaph if self._death.wait(_EXIT_SECONDS) else f"a rank hung up: {error}"
            ) from None
        return [answers[rank] for rank in requests]

    def close(self) -> None:
        self._end("the ranks have been closed")
        for process in self._processes:
            process.wait()
            assert process.stdin
            process.stdin.close()

    def _start(self, memory: int) -> None:
        ours, theirs = Pipe()
        self._links.append(ours)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},  # this very engine
                stdin=subprocess.PIPE,
                stdout=2,  # a library's chatter stays out of the model's text
                pass_fds=(theirs.fileno(), memory),
                start_new_session=True,  # Ctrl-C stops a reply, not the ranks
            )
        self._processes.append(process)

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        self._end(f"rank {rank} (process {process.pid}) {describe_exit(process.wait())}")

    def _end(self, epitaph: str) -> None:
        """The first to die is the cause. The others would wait for it for ever."""
        with self._lock:
            if not self._death.is_set():
                self._epitaph = epitaph
                self._death.set()
                for process in self._processes:
                    process.kill()


def _nameless_file() -> BinaryIO:
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("engine-ranks"), "r+b")
    return tempfile.TemporaryFile()


def _exit_with_the_engine() -> None:
    """On Linux SIGIO ends the process even while native code holds the GIL. Elsewhere the thread does."""
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()


def _serve(link: Connection) -> None:
    _exit_with_the_engine()
    worker = Worker()
    with suppress(EOFError, ConnectionError):
        while True:
            link.send(execute_call(worker, link.recv_bytes()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
