"""The base of the prefill node and the decode node: a network thread, and callbacks that run between steps.

The network thread moves KV while a step is computing. It never touches the engine. To read or write the engine's state,
it queues a callback, which the engine's own thread runs between two steps.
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

# The KV in one frame, rounded to whole pages. A decode node stores one frame of a prompt between two steps. The value
# is an estimate: a larger frame needs fewer steps to arrive, but delays the running sequences for longer.
FRAME_BYTES = 16 << 20

# A function to run between steps, and the future that receives its result.
_Callback = tuple[Callable[[], object], asyncio.Future[Any]]


class TransferEngine(Protocol):
    """The part of `EngineCore` that a prefill or decode node uses."""

    scheduler: Scheduler
    input_processor: InputProcessor
    kv_codec: KVCodec | None
    active_completions: dict[TokenSequence, CompletionState]

    def add(self, request: EngineRequest) -> list[CompletionState]: ...

    def remove(self, completion: CompletionState) -> None: ...


class TransferNode:
    """The network thread calls `wake` whenever `run_callbacks` has something to do."""

    def __init__(self, engine: TransferEngine, transport_config: TransportConfig, wake: Callable[[], object]) -> None:
        assert engine.kv_codec, "the engine was not started as a prefill node or a decode node"
        self.transfer_stats = TransferStats()
        self._engine = engine
        self._kv_codec = engine.kv_codec
        self._transport_config = transport_config
        self._wake = wake
        self._block_size = engine.scheduler.layout.block_size
        page_bytes = self._kv_codec.max_token_bytes * self._block_size
        self._max_chunk_tokens = max(FRAME_BYTES // page_bytes, 1) * self._block_size

        self._new_callbacks: deque[_Callback] = deque()  # the network thread appends, and the engine's thread pops
        self._retried_callbacks: list[_Callback] = []  # these returned None when they last ran
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run_event_loop, name="kv-transfer", daemon=True)
        self._thread.start()

    def run_callbacks(self) -> bool:
        """Runs the queued callbacks, and returns whether they may have changed the engine.

        The engine's thread must call this after every step, and after it has added or removed a request.
        """
        callbacks = self._retried_callbacks
        self._retried_callbacks = []
        for _ in range(len(self._new_callbacks)):
            callbacks.append(self._new_callbacks.popleft())

        engine_changed = False
        for callback, future in callbacks:
            if future.cancelled():
                continue
            result = callback()
            if result is None:
                self._retried_callbacks.append((callback, future))
            else:
                self._loop.call_soon_threadsafe(_set_result_unless_done, future, result)
                engine_changed = True
        return engine_changed

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def _run_between_steps(self, callback: Callable[[], T | None]) -> asyncio.Future[T]:
        """Has `callback` run between steps until it returns something other than None, and returns a future for that.

        The callback may run once more after its future has been cancelled.
        """
        future: asyncio.Future[T] = self._loop.create_future()
        self._new_callbacks.append((callback, future))
        self._wake()
        return future

    def _run_event_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())


def _set_result_unless_done(future: asyncio.Future[T], result: T) -> None:
    if not future.done():
        future.set_result(result)
