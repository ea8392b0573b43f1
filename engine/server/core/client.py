"""The API server's handle on the engine core's process. It starts it, sends it requests, and notices its failure."""

import asyncio
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import psutil

from engine.distributed.exit_status import describe_exit
from engine.frontend.output_processor import EngineRequest
from engine.server.core.channel import Channel, encode_frame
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
    UpdateWeights,
    WeightsUpdated,
)
from engine.server.core.metrics import Metrics
from engine.server.core.output_collector import RequestOutputCollector
from engine.server.http.errors import ApiError, prefill_failed
from engine.server.settings import HEARTBEAT_SECONDS, ModelSettings

# The engine core's process has this long to exit by itself before it is killed.
_EXIT_SECONDS = 5


class EngineCoreClient:
    _process: subprocess.Popen[bytes]

    def __init__(self, metrics: Metrics, settings: ModelSettings) -> None:
        self.failure: CoreFailed | None = None
        self._metrics = metrics
        self._settings = settings
        self._channel = Channel(CoreResponse, self._on_message)
        self._ready: asyncio.Future[CoreReady] = asyncio.get_running_loop().create_future()
        self._collectors: dict[int, RequestOutputCollector] = {}  # of the unfinished requests, by request id
        self._request_ids = itertools.count()
        # Each unfinished completion takes a place in the queue, and so does each request that is still being prepared.
        self._num_queue_places_used = 0
        self._weight_updates: deque[asyncio.Future[ApiError | None]] = deque()  # in the order of their replies
        self._core_has_sequences = False
        self._seconds_since_last_message = 0

    async def start(self, model: str, engine_options: Mapping[str, object], init_message: InitCore) -> None:
        """Starts the engine core's process, which then begins to load the model."""
        our_socket, core_socket = socket.socketpair()
        our_socket.sendall(encode_frame(init_message))
        with core_socket:
            inherited_fds = [core_socket.fileno()]
            if init_message.kv_listener_fd is not None:
                inherited_fds.append(init_message.kv_listener_fd)
            arguments = [str(core_socket.fileno()), model, json.dumps(engine_options)]
            command = [sys.executable, "-P", "-m", "engine.server.core.process", *arguments]
            # glibc would otherwise keep, for each compiling thread, the memory of the largest grammar that it met.
            env = {"MALLOC_ARENA_MAX": "1", **os.environ}
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=inherited_fds, process_group=0, env=env
            )
        await self._channel.open(our_socket)

    async def wait_until_ready(self) -> CoreReady:
        return await asyncio.shield(self._ready)

    async def wait_for_failure(self) -> None:
        """Waits until the engine core exits or hangs. Then sets `failure`, and fails every unfinished request."""
        has_hung = await self._wait_for_exit_or_hang()
        if has_hung:
            message = f"a step took over {self._settings.step_timeout:g} s, the --step-timeout"
            self.failure = CoreFailed(message, bad_input=False)
            self._kill()
        if not self.failure:  # the core has ended without saying why
            exit_status = await self._wait_for_exit_status()
            self.failure = CoreFailed(f"its process {describe_exit(exit_status)}", bad_input=False)
        for request_id in list(self._collectors):
            self._fail_request(request_id, self._core_stopped_error())
        while self._weight_updates:
            self._weight_updates.popleft().set_result(self._core_stopped_error())

    async def update_weights(self, folder: str) -> None:
        """Returns once the new weights serve. An update that has been sent goes on even if this call is cancelled."""
        self.check_alive()
        outcome = asyncio.get_running_loop().create_future()
        self._weight_updates.append(outcome)
        self._channel.send(UpdateWeights(folder))
        error = await asyncio.shield(outcome)
        if error:
            raise error

    async def stop(self) -> None:
        self._channel.close()
        if not self._ready.done():  # while the core loads the model, it does not notice that its channel has closed
            self._kill()
        await self._wait_for_exit_status()

    @property
    def is_busy(self) -> bool:
        return self._core_has_sequences and not self._channel.closed.is_set()

    def check_alive(self) -> None:
        if self.failure or self._channel.closed.is_set():
            raise self._core_stopped_error()

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        """Holds one place in the queue while a request is prepared, or raises a 429 if the queue is full."""
        self._check_queue_has_room()
        self._num_queue_places_used += 1
        try:
            yield
        finally:
            self._num_queue_places_used -= 1

    @contextmanager
    def submit(
        self, engine_requests: Sequence[EngineRequest], *, arrival_time: float, prompt_only: bool
    ) -> Iterator[RequestOutputCollector]:
        """Sends the prompts of one HTTP request to the engine core. Leaving the context aborts what is unfinished."""
        self.check_alive()
        self._check_queue_has_room()  # while this request was prepared, others may have filled the queue
        request_id = next(self._request_ids)
        self._channel.send(AddRequest.pack(request_id, engine_requests))
        collector = RequestOutputCollector(
            request_id, engine_requests, self._metrics, arrival_time=arrival_time, prompt_only=prompt_only
        )
        self._collectors[request_id] = collector
        self._num_queue_places_used += collector.num_unfinished
        try:
            yield collector
        finally:
            self._end_request(request_id)

    def _check_queue_has_room(self) -> None:
        max_queue_length = self._settings.max_queue_length
        if self._num_queue_places_used >= self._ready.result().max_num_seqs + max_queue_length:
            message = f"the queue is full, at a --max-queue-length of {max_queue_length}; try again shortly"
            raise ApiError(429, message, code="queue_full")

    async def _wait_for_exit_or_hang(self) -> bool:
        """Returns True if the core has been silent for --step-timeout, or False if its channel has closed.

        Seconds are counted, and not read from a clock, so that a pause of the whole machine is not taken for a hang.
        """
        while not self._channel.closed.is_set():
            if self._seconds_since_last_message > self._settings.step_timeout:
                return True
            with suppress(TimeoutError):
                await asyncio.wait_for(self._channel.closed.wait(), HEARTBEAT_SECONDS)
            if self._ready.done():  # loading the model may take any time
                self._seconds_since_last_message += HEARTBEAT_SECONDS
        return False

    def _on_message(self, message: CoreResponse) -> None:
        self._seconds_since_last_message = 0
        match message:
            case StepOutputs():
                self._on_step_outputs(message)
            case RequestRejected():
                self._fail_request(message.request_id, ApiError(400, message.message, param=message.field))
            case KVFetchFailed():
                self._fail_request(message.request_id, prefill_failed(message.status, message.message))
            case WeightsUpdated(error=None):
                self._weight_updates.popleft().set_result(None)
            case WeightsUpdated():
                error = ApiError(400, f"the old weights are still serving: {message.error}", param="path")
                self._weight_updates.popleft().set_result(error)
            case CoreReady():
                self._metrics.record(message.stats)
                self._metrics.processes += self._process_tree()
                self._ready.set_result(message)
            case CoreFailed():
                self.failure = message

    def _on_step_outputs(self, outputs: StepOutputs) -> None:
        self._metrics.record(outputs.stats)
        self._core_has_sequences = bool(outputs.stats.running or outputs.stats.waiting)
        for delta in outputs.deltas:
            collector = self._collectors.get(delta.request_id)
            if collector is None:  # the request was aborted while this step ran
                continue
            num_unfinished_before = collector.num_unfinished
            collector.add_delta(delta)
            self._num_queue_places_used -= num_unfinished_before - collector.num_unfinished
            if collector.error or not collector.num_unfinished:
                self._end_request(delta.request_id)

    def _fail_request(self, request_id: int, error: ApiError) -> None:
        if request_id in self._collectors:
            self._collectors[request_id].fail(error)
            self._end_request(request_id)

    def _end_request(self, request_id: int) -> None:
        """Stops tracking a request, and aborts any of its completions that are unfinished."""
        collector = self._collectors.pop(request_id, None)
        if collector and collector.num_unfinished:
            self._num_queue_places_used -= collector.num_unfinished
            self._metrics.finished.labels("abort").inc(collector.num_unfinished)
            self._channel.send(AbortRequest(request_id))

    def _core_stopped_error(self) -> ApiError:
        message = "the engine core has stopped"
        if self.failure:
            message += f": {self.failure.message}"
        return ApiError(503, message, code="engine_stopped")

    async def _wait_for_exit_status(self) -> int:
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, _EXIT_SECONDS)
        self._kill()
        return self._process.wait()

    def _kill(self) -> None:
        if self._process.poll() is not None:
            return
        processes = self._process_tree()
        os.killpg(self._process.pid, signal.SIGKILL)  # the core's process group includes any compiler that it runs
        for process in processes:  # each rank leads a process group of its own, and a frozen rank cannot end itself
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _process_tree(self) -> list[psutil.Process]:
        """Returns the engine core's process, and the processes of its ranks on this host."""
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._process.pid)
            return [process, *process.children(recursive=True)]
        return []
