"""The HTTP process's handle on the step loop: starts it, hands it jobs, bounds the queue, and notices its end."""

import asyncio
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil

from engine.config import SamplingParams
from engine.distributed.exit_status import describe_exit
from engine.server.core.channel import Channel, frame_of
from engine.server.core.jobs import Job
from engine.server.core.messages import (
    AbortRequest,
    AddRequest,
    CoreFailed,
    CoreReady,
    CoreResponse,
    InitCore,
    KVFetchFailed,
    RequestRejected,
    StepOutputs,
)
from engine.server.core.metrics import Metrics
from engine.server.http.errors import ApiError, prefill_failed
from engine.server.settings import REPORT_SECONDS, ModelSettings

_EXIT_SECONDS = 5


class EngineCoreClient:
    _process: subprocess.Popen[bytes]

    def __init__(self, metrics: Metrics, settings: ModelSettings) -> None:
        self.failure: CoreFailed | None = None
        self._metrics, self._settings = metrics, settings
        self._channel = Channel(CoreResponse, self._receive)
        self._ready: asyncio.Future[CoreReady] = asyncio.get_running_loop().create_future()
        self._jobs: dict[int, Job] = {}
        self._numbers = itertools.count()
        self._open = 0  # unfinished sequences, and one for each request that is being prepared
        self._is_busy = False
        self._silent_seconds = 0

    async def start(self, model: str, options: Mapping[str, object], join: InitCore) -> None:
        ours, theirs = socket.socketpair()
        ours.sendall(frame_of(join))
        with theirs:
            shared = [theirs.fileno()] if join.listener is None else [theirs.fileno(), join.listener]
            arguments = str(theirs.fileno()), model, json.dumps(options)
            command = sys.executable, "-P", "-m", "engine.server.core.process", *arguments
            # glibc would otherwise keep, for each compiling thread, the memory of the largest grammar that it met.
            env = {"MALLOC_ARENA_MAX": "1", **os.environ}
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=shared, process_group=0, env=env
            )
        await self._channel.open(ours)

    async def loaded(self) -> CoreReady:
        return await asyncio.shield(self._ready)

    async def broken(self) -> CoreFailed:
        """Waits for the step loop to die or to hang, and fails every job."""
        if await self._hangs():
            message = f"a step took over {self._settings.step_timeout:g} s, the --step-timeout"
            self.failure = CoreFailed(message, bad_input=False)
            self._kill()
        if not self.failure:
            self.failure = CoreFailed(f"its process {describe_exit(await self._exit_status())}", bad_input=False)
        for job in list(self._jobs.values()):
            job.fail(self._unavailable())
            self._forget(job)
        return self.failure

    async def stop(self) -> None:
        self._channel.close()
        if not self._ready.done():  # while it loads, it does not look at its channel
            self._kill()
        await self._exit_status()

    @property
    def is_busy(self) -> bool:
        return self._is_busy and not self._channel.closed.is_set()

    def check_alive(self) -> None:
        if self.failure or self._channel.closed.is_set():
            raise self._unavailable()

    @contextmanager
    def place(self) -> Iterator[None]:
        """A place in the queue, for a request to be prepared in."""
        length = self._settings.max_queue_length
        if self._open >= self._ready.result().max_num_seqs + length:
            message = f"the queue is full, at a --max-queue-length of {length}; try again shortly"
            raise ApiError(429, message, code="queue_full")
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    @contextmanager
    def run(
        self, prompts: list[list[int]], params: SamplingParams, source: tuple[str, int] | None, arrival: float
    ) -> Iterator[Job]:
        """Leaving aborts whatever is unfinished."""
        self.check_alive()
        with self.place():  # others may have filled the queue with many choices each
            core_request = AddRequest(next(self._numbers), prompts, params, source)
            self._channel.send(core_request)
            job = self._jobs[core_request.job] = Job(core_request, arrival, self._metrics)
            self._open += job.unfinished
        try:
            yield job
        finally:
            self._forget(job)

    async def _hangs(self) -> bool:
        """Seconds are counted, not read off a clock, so that a pause of the whole machine is not taken for a hang."""
        while not self._channel.closed.is_set():
            if self._silent_seconds > self._settings.step_timeout:
                return True
            with suppress(TimeoutError):
                await asyncio.wait_for(self._channel.closed.wait(), REPORT_SECONDS)
            if self._ready.done():
                self._silent_seconds += REPORT_SECONDS
        return False

    def _receive(self, notice: CoreResponse) -> None:
        self._silent_seconds = 0
        match notice:
            case StepOutputs():
                self._report(notice)
            case RequestRejected() if job := self._jobs.get(notice.job):
                job.fail(ApiError(400, notice.message, param=notice.field))
                self._forget(job)
            case KVFetchFailed() if job := self._jobs.get(notice.job):
                job.fail(prefill_failed(notice.status, notice.message))
                self._forget(job)
            case CoreReady():
                self._metrics.show(notice.load)
                self._metrics.processes += self._family()
                self._ready.set_result(notice)
            case CoreFailed():
                self.failure = notice

    def _report(self, report: StepOutputs) -> None:
        self._metrics.show(report.load)
        self._is_busy = bool(report.load.running or report.load.waiting)
        for delta in report.deltas:
            if job := self._jobs.get(delta.job):
                before = job.unfinished
                job.add_delta(delta)
                self._open -= before - job.unfinished
                if job.error or not job.unfinished:
                    self._forget(job)

    def _forget(self, job: Job) -> None:
        if self._jobs.pop(job.number, None) and job.unfinished:
            self._open -= job.unfinished
            self._metrics.finished.labels("abort").inc(job.unfinished)
            self._channel.send(AbortRequest(job.number))

    def _unavailable(self) -> ApiError:
        cause = f": {self.failure.message}" if self.failure else ""
        return ApiError(503, f"the step loop has stopped{cause}", code="engine_stopped")

    async def _exit_status(self) -> int:
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, _EXIT_SECONDS)
        self._kill()
        return self._process.wait()

    def _kill(self) -> None:
        if self._process.poll() is None:
            family = self._family()
            os.killpg(self._process.pid, signal.SIGKILL)  # its group holds any compiler
            for process in family:  # a rank leads a group of its own, and one that is frozen cannot end itself
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def _family(self) -> list[psutil.Process]:
        """The step loop's process, and its ranks on this host."""
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._process.pid)
            return [process, *process.children(recursive=True)]
        return []
