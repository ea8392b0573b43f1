"""What both kinds of node are built on: a thread for the sockets, whose errands the step loop runs between steps.

So KV moves while a step computes, and yet only the step loop's thread ever touches the engine.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from engine.frontend.input_processor import InputProcessor
from engine.frontend.output_processor import CompletionState, EngineRequest
from engine.kv_transfer.kv_codec import KVCodec
from engine.kv_transfer.messages import TransferStats
from engine.kv_transfer.transport import TransportConfig
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import TokenSequence

T = TypeVar("T")

FRAME_BYTES = 16 << 20  # of rows. A decode node stores one frame of a prompt between two steps.


class TransferEngine(Protocol):
    """The part of `EngineCore` that a prefill or decode node uses."""

    scheduler: Scheduler
    input_processor: InputProcessor
    kv_codec: KVCodec | None
    active_completions: dict[TokenSequence, CompletionState]

    def add(self, request: EngineRequest) -> list[CompletionState]: ...

    def remove(self, completion: CompletionState) -> None: ...


class TransferNode:
    """`wake` is called, from the sockets' thread, whenever `run_callbacks` has something to do."""

    def __init__(self, engine: TransferEngine, transport_config: TransportConfig, wake: Callable[[], object]) -> None:
        assert engine.kv_codec, "the engine was started with no role in a split"
        self.transfer_stats = TransferStats()
        self._engine, self._kv_codec, self._transport_config, self._wake = (
            engine,
            engine.kv_codec,
            transport_config,
            wake,
        )
        self._block_size = engine.scheduler.layout.block_size
        page_bytes = self._kv_codec.max_token_bytes * self._block_size
        self._frame_tokens = max(FRAME_BYTES // page_bytes, 1) * self._block_size
        self._posted: deque[tuple[Callable[[], object], asyncio.Future[Any]]] = deque()
        self._unready: list[tuple[Callable[[], object], asyncio.Future[Any]]] = []
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="kv-transfer", daemon=True)
        self._thread.start()

    def run_callbacks(self) -> bool:
        """For the step loop, after every step and every change. Says whether the engine may have changed."""
        callbacks = self._unready + [self._posted.popleft() for _ in range(len(self._posted))]
        self._unready, changed = [], False
        for work, future in callbacks:
            if future.cancelled():
                continue
            if (result := work()) is None:
                self._unready.append((work, future))
            else:
                self._loop.call_soon_threadsafe(_settle, future, result)
                changed = True
        return changed

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def _run_between_steps(self, work: Callable[[], T | None]) -> asyncio.Future[T]:
        """Has `work` run between steps until it gives something. It may yet run once after it has been cancelled."""
        future: asyncio.Future[T] = self._loop.create_future()
        self._posted.append((work, future))
        self._wake()
        return future

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())


def _settle(future: asyncio.Future[T], result: T) -> None:
    if not future.done():
        future.set_result(result)
