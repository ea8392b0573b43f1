"""The engine core's process: `python -m engine.server.core.process FD MODEL OPTIONS`.

It runs steps, and sends their output to the API server over the socket FD. It exits when that socket closes.
"""

import asyncio
import atexit
import gc
import json
import logging
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from engine.config.engine_args import EngineArgs
from engine.config.errors import BackendFailure, EngineError
from engine.config.field_errors import FieldError
from engine.distributed.worker_group import WorkerGroup
from engine.frontend.grammar_matcher import GrammarMatcher
from engine.frontend.output_processor import CompletionState, EngineRequest
from engine.kv_transfer.decode import DecodeNode
from engine.kv_transfer.messages import TransferError
from engine.kv_transfer.node import TransferNode
from engine.kv_transfer.prefill import PrefillNode
from engine.kv_transfer.transport import TransportConfig
from engine.runtime.core import EngineCore
from engine.runtime.startup import create_engine_core
from engine.runtime.weight_update import update_weights
from engine.server.core.channel import Channel
from engine.server.core.messages import (
    AbortRequest,
    AddRequest,
    CoreFailed,
    CoreReady,
    CoreRequest,
    InitCore,
    KVFetchFailed,
    OutputDelta,
    RequestRejected,
    SchedulerStats,
    StepOutputs,
    UpdateWeights,
    WeightsUpdated,
)
from engine.server.settings import HEARTBEAT_SECONDS, LOG_FORMAT

_GRAMMAR_THREADS = 4
# llguidance recurses along a chain of rules, and a stack overflow would end the process.
_GRAMMAR_THREAD_STACK_BYTES = 256 << 20

log = logging.getLogger("engine")


@dataclass(eq=False)
class _CompletionGroup:
    """The `n` completions of one prompt."""

    request_id: int
    prompt_index: int
    completions: list[CompletionState]
    has_sent_prompt_info: bool = False

    def take_delta(self) -> OutputDelta | None:
        """Returns the completions' new output.

        The first delta carries the PromptInfo, so nothing is sent until the first completion, which is the one that
        computes the prompt's logprobs, has a token.
        """
        prompt_info = None
        if not self.has_sent_prompt_info:
            if not self.completions[0].has_new_output:
                return None
            prompt_info = self.completions[0].prompt_info()
            self.has_sent_prompt_info = True
        updated = [completion for completion in self.completions if completion.has_new_output]
        outputs = [completion.take_output() for completion in updated]
        finished = [completion.stats() for completion in updated if completion.finish_reason]
        return OutputDelta(self.request_id, self.prompt_index, outputs, prompt_info, finished)


class EngineCoreProc:
    """Drives an EngineCore from an event loop, which handles the API server's messages between steps."""

    _engine: EngineCore

    def __init__(self) -> None:
        self.channel = Channel(CoreRequest, self._on_message)
        self.init_message: asyncio.Future[InitCore] = asyncio.get_running_loop().create_future()
        self._unfinished: dict[int, set[CompletionState]] = {}  # by request id
        self._group_of: dict[CompletionState, _CompletionGroup] = {}
        self._compile_tasks: dict[int, asyncio.Task[None]] = {}  # by request id
        self._grammar_threads = ThreadPoolExecutor(_GRAMMAR_THREADS)
        self._wake_up = asyncio.Event()
        self._transfer_node: TransferNode | None = None
        self._weight_update: UpdateWeights | None = None  # it waits for the unfinished requests, or is under way
        self._deferred: list[AddRequest | UpdateWeights] = []  # these have come since `_weight_update`

    async def run(self, engine: EngineCore) -> None:
        """Runs steps until the channel closes."""
        self._engine = engine
        self._transfer_node = self._start_transfer_node(self.init_message.result())
        try:
            await self._run_step_loop()
        finally:
            if self._transfer_node:
                self._transfer_node.close()

    def _start_transfer_node(self, init: InitCore) -> TransferNode | None:
        transport_config = TransportConfig(init.transfer_key, init.transfer_timeout)
        wake_up = partial(asyncio.get_running_loop().call_soon_threadsafe, self._wake_up.set)
        if init.kv_listener_fd is not None:
            listener = socket.socket(fileno=init.kv_listener_fd)
            return PrefillNode(self._engine, transport_config, wake_up, listener, init.max_queue_length)
        if init.role == "decode":
            return DecodeNode(self._engine, transport_config, wake_up, self._on_kv_fetch_failed)
        return None

    async def _run_step_loop(self) -> None:
        self.channel.send(self._ready_message())
        channel_closed = asyncio.create_task(self.channel.closed.wait())
        channel_closed.add_done_callback(lambda _: self._wake_up.set())
        while not channel_closed.done():
            if self._weight_update and self._can_update_weights:
                await self._update_weights(self._weight_update.folder)
            self._wake_up.clear()
            may_have_more_work = self._step()
            if not may_have_more_work and not self._can_update_weights:
                await self._wait_for_work()
            # One turn of the event loop reads the messages that came during the step, and only the next turn resumes
            # this task after that.
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    @property
    def _can_update_weights(self) -> bool:
        return self._weight_update is not None and not self._unfinished and not self._compile_tasks

    async def _update_weights(self, folder: str) -> None:
        """Loads on another thread, so that heartbeats go on and the API server does not take the load for a hang."""
        loading = asyncio.create_task(asyncio.to_thread(update_weights, self._engine, folder))
        while not loading.done():
            self.channel.send(StepOutputs([], self._scheduler_stats()))
            await asyncio.wait([loading], timeout=HEARTBEAT_SECONDS)
        try:
            loading.result()
        except EngineError as error:
            self.channel.send(WeightsUpdated(str(error).encode(errors="replace").decode()))
        else:
            log.info("The weights are now those in %r", folder)
            self.channel.send(WeightsUpdated(None))

        deferred = self._deferred
        self._weight_update, self._deferred = None, []
        for message in deferred:
            self._on_message(message)

    async def _wait_for_work(self) -> None:
        """Waits at most until the next heartbeat is due, which tells the API server that the core has not hung."""
        try:
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                await self._wake_up.wait()
        except TimeoutError:
            if isinstance(self._engine.backend, WorkerGroup):
                self._engine.backend.check()

    def _step(self) -> bool:
        """Runs one step and sends its output. Returns whether another step may have something to do."""
        steps_before = self._engine.steps
        updated_completions = self._engine.step()
        ran_the_model = self._engine.steps > steps_before

        deltas = []
        updated_groups = dict.fromkeys(self._group_of[completion] for completion in updated_completions)
        for group in updated_groups:
            delta = group.take_delta()
            if delta:
                deltas.append(delta)
        for completion in updated_completions:
            if completion.finish_reason:
                self._forget_finished(completion)

        transfers_progressed = False
        if self._transfer_node:
            transfers_progressed = self._transfer_node.run_callbacks()
        self.channel.send(StepOutputs(deltas, self._scheduler_stats()))
        return transfers_progressed or (ran_the_model and bool(self._engine.active_completions))

    def _forget_finished(self, completion: CompletionState) -> None:
        request_id = self._group_of.pop(completion).request_id
        self._unfinished[request_id].remove(completion)
        if not self._unfinished[request_id]:
            del self._unfinished[request_id]

    def _on_message(self, message: CoreRequest) -> None:
        match message:
            case InitCore():
                self.init_message.set_result(message)
            case AbortRequest():
                self._abort(message.request_id)
            case AddRequest() | UpdateWeights() if self._weight_update:
                self._deferred.append(message)
            case UpdateWeights():
                self._weight_update = message
                self._wake_up.set()
            case AddRequest() if message.first.grammar:
                task = asyncio.create_task(self._compile_and_add(message.request_id, message.unpack()))
                self._compile_tasks[message.request_id] = task
            case AddRequest():
                self._add(message.request_id, [(request, None) for request in message.unpack()])

    async def _compile_and_add(self, request_id: int, requests: list[EngineRequest]) -> None:
        """Compiles on another thread, because a grammar can take as long to compile as many steps take to run."""

        def compile_all() -> list[tuple[EngineRequest, GrammarMatcher | None]]:
            return [(request, self._engine.input_processor.compile_grammar(request)) for request in requests]

        try:
            compiled = await asyncio.get_running_loop().run_in_executor(self._grammar_threads, compile_all)
        except Exception as error:  # whatever it is, the client must not be left waiting
            if not isinstance(error, EngineError):
                log.exception("A request could not be started")
            field = error.field if isinstance(error, FieldError) else None
            self.channel.send(RequestRejected(request_id, str(error), field))
        else:
            self._add(request_id, compiled)
        del self._compile_tasks[request_id]

    def _add(self, request_id: int, compiled_requests: list[tuple[EngineRequest, GrammarMatcher | None]]) -> None:
        self._unfinished[request_id] = set()
        for prompt_index, (request, matcher) in enumerate(compiled_requests):
            group = _CompletionGroup(request_id, prompt_index, self._engine.add(request, matcher))
            for completion in group.completions:
                self._group_of[completion] = group
                self._unfinished[request_id].add(completion)
        self._wake_up.set()

    def _abort(self, request_id: int) -> None:
        self._deferred = [
            message
            for message in self._deferred
            if isinstance(message, UpdateWeights) or message.request_id != request_id
        ]
        compile_task = self._compile_tasks.pop(request_id, None)
        if compile_task:
            compile_task.cancel()
        for completion in self._unfinished.pop(request_id, ()):
            self._engine.remove(completion)
            del self._group_of[completion]
        self._wake_up.set()

    def _on_kv_fetch_failed(self, completion: CompletionState, error: TransferError) -> None:
        request_id = self._group_of[completion].request_id
        self._abort(request_id)
        self.channel.send(KVFetchFailed(request_id, str(error), error.status))

    def _scheduler_stats(self) -> SchedulerStats:
        scheduler = self._engine.scheduler
        stats = SchedulerStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + sum(isinstance(message, AddRequest) for message in self._deferred),
            pages=scheduler.pool.size,
            held_pages=scheduler.pool.size - scheduler.pool.available,
            preemptions=scheduler.preemptions,
            steps=self._engine.steps,
        )
        if self._engine.speculator:
            spec_decoding_stats = self._engine.speculator.stats
            stats.draft_rounds = spec_decoding_stats.rounds
            stats.draft_tokens = spec_decoding_stats.drafted
            stats.accepted_draft_tokens = spec_decoding_stats.accepted
        if self._transfer_node:
            stats.transfer_stats = self._transfer_node.transfer_stats
        return stats

    def _ready_message(self) -> CoreReady:
        input_processor = self._engine.input_processor
        return CoreReady(
            tokenizer=input_processor.tokenizer.definition if input_processor.tokenizer else None,
            template=input_processor.template.settings if input_processor.template else None,
            vocab_size=input_processor.vocab_size,
            max_model_len=input_processor.max_model_len,
            eos_tokens=input_processor.eos_tokens,
            defaults=input_processor.defaults,
            max_num_seqs=self._engine.scheduler.budget.max_num_seqs,
            backend=self._engine.backend.name,
            stats=self._scheduler_stats(),
            pooling=input_processor.pooling,
            image_config=input_processor.images.config if input_processor.images else None,
        )


async def _load_and_run(connection: socket.socket, model: str, engine_options: Mapping[str, Any]) -> int:
    """Returns the process's exit status."""
    core_proc = EngineCoreProc()
    await core_proc.channel.open(connection)
    init = await core_proc.init_message  # it was sent before this process began
    log.setLevel(init.log_level.upper())
    try:
        # The API server's process enforces --step-timeout, for any number of ranks. A second timer, in the group of
        # ranks, would race with it to report a hung step.
        engine_args = replace(EngineArgs.from_dict(engine_options, init.role), step_timeout=sys.float_info.max)
        engine = create_engine_core(model, engine_args)
        threading.stack_size(_GRAMMAR_THREAD_STACK_BYTES)
        gc.freeze()
        atexit.register(gc.unfreeze)  # Triton reports any of its objects that are left uncollected as a leak
        with closing(engine):
            for adapter in init.lora_modules:
                engine.adapters.pin(adapter)
            await core_proc.run(engine)
    except Exception as error:
        core_proc.channel.send(_report_failure(error))
        core_proc.channel.close()
        await core_proc.channel.closed.wait()
        return 1
    return 0


def _report_failure(error: Exception) -> CoreFailed:
    """Returns the message for the API server, and logs the traceback unless the error's text explains itself."""
    bad_input = isinstance(error, EngineError | MemoryError)
    explains_itself = bad_input or isinstance(error, BackendFailure)
    has_rank_traceback = "__notes__" in vars(error)  # a rank's traceback is attached to the error as a note
    if not explains_itself or has_rank_traceback:
        log.error("The engine core failed", exc_info=error)

    message = str(error) or "out of memory"
    if not explains_itself:
        message = f"{type(error).__name__}: {error}"
    return CoreFailed(message.encode(errors="replace").decode(), bad_input)


def main() -> None:
    socket_fd, model, engine_options = sys.argv[1:]
    logging.basicConfig(format=LOG_FORMAT)
    # A service manager signals every process at once, but the API server needs this one to finish its open requests.
    for signal_number in signal.SIGTERM, signal.SIGINT:
        signal.signal(signal_number, lambda *_: None)
    connection = socket.socket(fileno=int(socket_fd))
    connection.set_inheritable(False)
    sys.exit(asyncio.run(_load_and_run(connection, model, json.loads(engine_options))))


if __name__ == "__main__":
    main()
