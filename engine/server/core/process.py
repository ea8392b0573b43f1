"""The step loop's process: `python -m engine.server.core.process FD MODEL OPTIONS`. It lives as long as its channel."""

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
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

from engine.config.engine_args import EngineArgs
from engine.config.errors import BackendFailure, EngineError
from engine.config.field_errors import FieldError
from engine.distributed.worker_group import WorkerGroup
from engine.frontend.output_processor import CompletionState, EngineRequest
from engine.kv_transfer.decode import DecodeNode
from engine.kv_transfer.messages import TransferError
from engine.kv_transfer.node import TransferNode
from engine.kv_transfer.prefill import PrefillNode
from engine.kv_transfer.transport import TransportConfig
from engine.runtime.core import EngineCore
from engine.runtime.startup import create_engine_core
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
    PromptInfo,
    RequestRejected,
    SchedulerStats,
    StepOutputs,
)
from engine.server.settings import LOG_FORMAT, REPORT_SECONDS

_COMPILERS = 4
_COMPILER_STACK_BYTES = 256 << 20  # llguidance recurses along a chain of rules, and an overflow would end the process


@dataclass(eq=False)
class _Group:
    """The completions of one prompt."""

    job: int
    prompt: int
    completions: list[CompletionState]
    opened: bool = False

    def delta(self) -> OutputDelta | None:
        """Nothing is told before the first completion, which is the one that scores the prompt, has a token."""
        first, prompt_info = self.completions[0], None
        if not self.opened:
            if not first.has_new_output:
                return None
            scored = first.request.params.prompt_logprobs is not None
            prompt_info, self.opened = (
                PromptInfo(first.sequence.cached or 0, first.prompt_logprobs if scored else None),
                True,
            )
        return OutputDelta(
            self.job, self.prompt, [c.take_output() for c in self.completions if c.has_new_output], prompt_info
        )


class EngineCoreProc:
    _engine: EngineCore

    def __init__(self) -> None:
        self.channel = Channel(CoreRequest, self._receive)
        self._jobs: dict[int, set[CompletionState]] = {}  # the unfinished ones
        self._groups: dict[CompletionState, _Group] = {}
        self._compiling: dict[int, asyncio.Task[None]] = {}
        self._compilers = ThreadPoolExecutor(_COMPILERS)
        self._changed = asyncio.Event()
        self._node: TransferNode | None = None
        self.joined: asyncio.Future[InitCore] = asyncio.get_running_loop().create_future()

    async def run(self, engine: EngineCore) -> None:
        self._engine = engine
        self._node = self._open_node(self.joined.result())
        try:
            await self._run()
        finally:
            if self._node:
                self._node.close()

    def _open_node(self, join: InitCore) -> TransferNode | None:
        transport_config = TransportConfig(join.key, join.timeout)
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._changed.set)
        if join.listener is not None:
            return PrefillNode(
                self._engine, transport_config, wake, socket.socket(fileno=join.listener), join.max_queue_length
            )
        return (
            DecodeNode(self._engine, transport_config, wake, self._kv_fetch_failed) if join.role == "decode" else None
        )

    async def _run(self) -> None:
        self.channel.send(self._ready())
        closed = asyncio.create_task(self.channel.closed.wait())
        closed.add_done_callback(lambda _: self._changed.set())
        while not closed.done():
            self._changed.clear()
            if not self._step():
                await self._rest()
            # One turn of the event loop reads what came during the step, and only the next resumes after that.
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    async def _rest(self) -> None:
        """Not for long: the next report tells the HTTP process that this one has not hung."""
        try:
            async with asyncio.timeout(REPORT_SECONDS):
                await self._changed.wait()
        except TimeoutError:
            if isinstance(self._engine.backend, WorkerGroup):
                self._engine.backend.check()

    def _step(self) -> bool:
        """Says whether another step may have something to do."""
        steps = self._engine.steps
        grown = self._engine.step()
        deltas = [group.delta() for group in dict.fromkeys(map(self._groups.__getitem__, grown))]
        for completion in grown:
            if completion.finish_reason:
                job = self._groups.pop(completion).job
                self._jobs[job].remove(completion)
                if not self._jobs[job]:
                    del self._jobs[job]
        ran_callbacks = bool(self._node and self._node.run_callbacks())
        self.channel.send(StepOutputs([item for item in deltas if item], self._load()))
        return ran_callbacks or (self._engine.steps > steps and bool(self._engine.active_completions))

    def _receive(self, core_request: CoreRequest) -> None:
        if isinstance(core_request, InitCore):
            self.joined.set_result(core_request)
        elif isinstance(core_request, AbortRequest):
            self._abort(core_request.job)
        elif core_request.params.structured_outputs:
            self._compiling[core_request.job] = asyncio.create_task(self._compile(core_request))
        else:
            self._add(core_request.job, self._requests(core_request))

    async def _compile(self, core_request: AddRequest) -> None:
        """A grammar can take many steps' time to compile."""
        requests = await asyncio.get_running_loop().run_in_executor(self._compilers, self._requests, core_request)
        del self._compiling[core_request.job]
        self._add(core_request.job, requests)

    def _requests(self, core_request: AddRequest) -> list[EngineRequest] | RequestRejected:
        try:
            made = (
                self._engine.input_processor.prompt({"prompt_token_ids": ids}, core_request.params)
                for ids in core_request.prompts
            )
            return [replace(request, prefill_address=core_request.prefill_address) for request in made]
        except Exception as error:
            if not isinstance(error, EngineError):
                logging.getLogger("engine").exception("A request could not be started")
            return RequestRejected(core_request.job, str(error), error.field if isinstance(error, FieldError) else None)

    def _add(self, job: int, requests: list[EngineRequest] | RequestRejected) -> None:
        if isinstance(requests, RequestRejected):
            self.channel.send(requests)
            return
        groups = [_Group(job, index, self._engine.add(request)) for index, request in enumerate(requests)]
        added = {completion: group for group in groups for completion in group.completions}
        self._groups |= added
        self._jobs[job] = set(added)
        self._changed.set()

    def _abort(self, job: int) -> None:
        if compiling := self._compiling.pop(job, None):
            compiling.cancel()
        for completion in self._jobs.pop(job, ()):
            self._engine.remove(completion)
            del self._groups[completion]
        self._changed.set()

    def _kv_fetch_failed(self, completion: CompletionState, error: TransferError) -> None:
        job = self._groups[completion].job
        self._abort(job)
        self.channel.send(KVFetchFailed(job, str(error), error.status))

    def _load(self) -> SchedulerStats:
        scheduler, pool = self._engine.scheduler, self._engine.scheduler.pool
        held = pool.size - pool.available
        drafts = astuple(self._engine.speculator.stats) if self._engine.speculator else ()
        queues = len(scheduler.running), len(scheduler.waiting)
        load = SchedulerStats(*queues, pool.size, held, scheduler.preemptions, self._engine.steps, *drafts)
        if self._node:
            load.transfer_stats = self._node.transfer_stats
        return load

    def _ready(self) -> CoreReady:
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
            load=self._load(),
        )


async def _serve(connection: socket.socket, model: str, arguments: Mapping[str, Any]) -> int:
    worker = EngineCoreProc()
    await worker.channel.open(connection)
    join = await worker.joined  # it was sent before this process began
    try:
        # The API server's process enforces --step-timeout, for any number of ranks. A second timer, in the group of
        # ranks, would race with it to report a hung step.
        engine_args = replace(EngineArgs.of(arguments, join.role), step_timeout=sys.float_info.max)
        engine = create_engine_core(model, engine_args)
        threading.stack_size(_COMPILER_STACK_BYTES)
        gc.freeze()
        atexit.register(gc.unfreeze)  # Triton reports whatever of its own is left uncollected as a leak
        with closing(engine):
            await worker.run(engine)
    except Exception as error:
        bad_input = isinstance(error, EngineError | MemoryError)
        explained = bad_input or isinstance(error, BackendFailure)
        if not explained or "__notes__" in vars(error):  # a rank's own traceback is a note
            logging.getLogger("engine").exception("The step loop failed")
        message = str(error) if explained else f"{type(error).__name__}: {error}"
        worker.channel.send(CoreFailed((message or "out of memory").encode(errors="replace").decode(), bad_input))
        worker.channel.close()
        await worker.channel.closed.wait()
        return 1
    return 0


def main() -> None:
    descriptor, model, options = sys.argv[1:]
    logging.basicConfig(format=LOG_FORMAT)
    logging.getLogger("engine").setLevel(logging.INFO)
    for number in signal.SIGTERM, signal.SIGINT:  # a service manager signals every process; draining needs this one
        signal.signal(number, lambda *_: None)
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    sys.exit(asyncio.run(_serve(connection, model, json.loads(options))))


if __name__ == "__main__":
    main()
