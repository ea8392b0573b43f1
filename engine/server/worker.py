"""The step loop's process: `python -m engine.server.worker FD MODEL OPTIONS`. It lives as long as its channel."""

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

from engine.runtime.completion import Completion, Request
from engine.runtime.core import Engine
from engine.runtime.options import Options
from engine.runtime.ranks.group import RankGroup
from engine.runtime.startup import start
from engine.runtime.transfer.decode import DecodeNode
from engine.runtime.transfer.link import Terms
from engine.runtime.transfer.messages import TransferError
from engine.runtime.transfer.node import Node
from engine.runtime.transfer.prefill import PrefillNode
from engine.server.channel import Channel
from engine.server.messages import (
    Abort,
    Failed,
    Join,
    Load,
    News,
    Opening,
    Order,
    Ready,
    Refused,
    Report,
    Submit,
    Unfetched,
)
from engine.server.settings import LOG_FORMAT, REPORT_SECONDS
from engine.spec.errors import BackendFailure, EngineError
from engine.spec.fields import FieldError

_COMPILERS = 4
_COMPILER_STACK_BYTES = 256 << 20  # llguidance recurses along a chain of rules, and an overflow would end the process


@dataclass(eq=False)
class _Group:
    """The completions of one prompt."""

    job: int
    prompt: int
    completions: list[Completion]
    opened: bool = False

    def news(self) -> News | None:
        """Nothing is told before the first completion, which is the one that scores the prompt, has a token."""
        first, opening = self.completions[0], None
        if not self.opened:
            if not first.has_news:
                return None
            scored = first.request.params.prompt_logprobs is not None
            opening, self.opened = Opening(first.sequence.cached or 0, first.prompt_logprobs if scored else None), True
        return News(self.job, self.prompt, [c.take() for c in self.completions if c.has_news], opening)


class Worker:
    _engine: Engine

    def __init__(self) -> None:
        self.channel = Channel(Order, self._receive)
        self._jobs: dict[int, set[Completion]] = {}  # the unfinished ones
        self._groups: dict[Completion, _Group] = {}
        self._compiling: dict[int, asyncio.Task[None]] = {}
        self._compilers = ThreadPoolExecutor(_COMPILERS)
        self._changed = asyncio.Event()
        self._node: Node | None = None
        self.joined: asyncio.Future[Join] = asyncio.get_running_loop().create_future()

    async def run(self, engine: Engine) -> None:
        self._engine = engine
        self._node = self._open_node(self.joined.result())
        try:
            await self._run()
        finally:
            if self._node:
                self._node.close()

    def _open_node(self, join: Join) -> Node | None:
        terms = Terms(join.key, join.timeout)
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._changed.set)
        if join.listener is not None:
            return PrefillNode(self._engine, terms, wake, socket.socket(fileno=join.listener), join.max_queue_length)
        return DecodeNode(self._engine, terms, wake, self._unfetched) if join.role == "decode" else None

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
            if isinstance(self._engine.backend, RankGroup):
                self._engine.backend.check()

    def _step(self) -> bool:
        """Says whether another step may have something to do."""
        steps = self._engine.steps
        grown = self._engine.step()
        news = [group.news() for group in dict.fromkeys(map(self._groups.__getitem__, grown))]
        for completion in grown:
            if completion.finish_reason:
                job = self._groups.pop(completion).job
                self._jobs[job].remove(completion)
                if not self._jobs[job]:
                    del self._jobs[job]
        tended = bool(self._node and self._node.tend())
        self.channel.send(Report([item for item in news if item], self._load()))
        return tended or (self._engine.steps > steps and bool(self._engine.live))

    def _receive(self, order: Order) -> None:
        if isinstance(order, Join):
            self.joined.set_result(order)
        elif isinstance(order, Abort):
            self._abort(order.job)
        elif order.params.structured_outputs:
            self._compiling[order.job] = asyncio.create_task(self._compile(order))
        else:
            self._add(order.job, self._requests(order))

    async def _compile(self, order: Submit) -> None:
        """A grammar can take many steps' time to compile."""
        requests = await asyncio.get_running_loop().run_in_executor(self._compilers, self._requests, order)
        del self._compiling[order.job]
        self._add(order.job, requests)

    def _requests(self, order: Submit) -> list[Request] | Refused:
        try:
            made = (self._engine.intake.prompt({"prompt_token_ids": ids}, order.params) for ids in order.prompts)
            return [replace(request, source=order.source) for request in made]
        except Exception as error:
            if not isinstance(error, EngineError):
                logging.getLogger("engine").exception("A request could not be started")
            return Refused(order.job, str(error), error.field if isinstance(error, FieldError) else None)

    def _add(self, job: int, requests: list[Request] | Refused) -> None:
        if isinstance(requests, Refused):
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

    def _unfetched(self, completion: Completion, error: TransferError) -> None:
        job = self._groups[completion].job
        self._abort(job)
        self.channel.send(Unfetched(job, str(error), error.status))

    def _load(self) -> Load:
        scheduler, pool = self._engine.scheduler, self._engine.scheduler.pool
        held = pool.size - pool.available
        drafts = astuple(self._engine.speculator.acceptance) if self._engine.speculator else ()
        queues = len(scheduler.running), len(scheduler.waiting)
        load = Load(*queues, pool.size, held, scheduler.preemptions, self._engine.steps, *drafts)
        if self._node:
            load.traffic = self._node.traffic
        return load

    def _ready(self) -> Ready:
        intake = self._engine.intake
        return Ready(
            tokenizer=intake.tokenizer.definition if intake.tokenizer else None,
            template=intake.template.settings if intake.template else None,
            vocab_size=intake.vocab_size,
            max_model_len=intake.max_model_len,
            eos_tokens=intake.eos_tokens,
            defaults=intake.defaults,
            max_num_seqs=self._engine.scheduler.budget.max_num_seqs,
            backend=self._engine.backend.name,
            load=self._load(),
        )


async def _serve(connection: socket.socket, model: str, arguments: Mapping[str, Any]) -> int:
    worker = Worker()
    await worker.channel.open(connection)
    join = await worker.joined  # it was sent before this process began
    try:
        engine = start(model, Options.of(arguments, join.role))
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
        worker.channel.send(Failed((message or "out of memory").encode(errors="replace").decode(), bad_input))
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
