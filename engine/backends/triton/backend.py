"""Captures every bucket's graphs at load. A step is then one upload, one or two replays, its draws and one download."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count, product
from socket import socket

import numpy as np
from numpy.typing import NDArray

from engine.backends.triton.buckets import Bucket
from engine.backends.triton.device import Device, Work
from engine.backends.triton.launch import Call, Command, Launch, Launcher, blocks, power_of_two
from engine.backends.triton.lowering import embed, every_launch, lower, move_pages
from engine.backends.triton.memory import Arena, Buffer
from engine.backends.triton.plan import Plan
from engine.backends.triton.weights import DeviceWeights
from engine.config import CacheGroup
from engine.program.backend import AsyncBackend, BackendConfig, KVRows, RankBackend, Rendezvous
from engine.program.ops import MAIN_PROGRAM, GatherLogits, Matrix
from engine.program.step import Batch, SampleRequest
from engine.program.weights import StoredFormat, StoredFormats, WeightSource

_ANY_PAGES = 1 << 20  # until the pool has been sized

Tokens = Callable[[], list[int]]  # waits for them


class TritonBackend(RankBackend, AsyncBackend):
    supports_async = True

    def __init__(self, setup: BackendConfig, device: Device, launcher: Launcher) -> None:
        self._setup, self._device, self._launcher = setup, device, launcher
        self._lacks_peers = any(isinstance(op, GatherLogits) for op in setup.program.ops)
        self._graphs: dict[tuple[str, Bucket], Work] = {}
        self._begun: dict[int, Tokens] = {}
        self._handles = count()
        self._last_program = MAIN_PROGRAM
        self._loose: dict[str, Buffer] = {}
        any_pools = dict.fromkeys(setup.layout.groups, _ANY_PAGES)
        self._plan = Plan(setup, launcher.gpu_info, lambda _: StoredFormat("float32"), any_pools)  # the widest buffers
        self._lower(self._plan.table.buckets.largest())
        self.device, self.buffer_bytes = device.name, self._plan.arena.bytes + self._plan.weights.constant_bytes
        self.name = (
            f"triton ({device.name}, {'interpreted' if device.name == 'cpu' else f'sm_{launcher.gpu_info.arch}'})"
        )

    def weight_bytes(self, stored: StoredFormats) -> int:
        return DeviceWeights(self._setup, stored).arena.bytes

    def device_memory(self) -> int | None:
        with self._current():
            return self._device.free_bytes()

    def join(self, rendezvous: Rendezvous, listener: socket | None) -> None:
        with self._current():
            self._device.join(rendezvous, listener)
        self._lacks_peers = False

    def load(
        self, weights: WeightSource, pool_sizes: Mapping[CacheGroup, int], advance: Callable[[float], None]
    ) -> None:
        plan = self._plan = Plan(self._setup, self._launcher.gpu_info, weights.stored_format, pool_sizes)
        graphs = self._lower(plan.table.buckets)
        with self._current():
            self._launcher.prepare(every_launch(plan, graphs.values()))
            for memory in (*plan.weights.arena, *plan.arena, *plan.pool):
                self._device.allocate(memory)
            plan.weights.load(weights, self._device, self._launcher, plan.staging, advance)
            self._device.upload(plan.table.buffer, plan.table.fill([])[0])  # a capture may run, on padding alone
            if not self._lacks_peers:  # one of several ranks can be loaded alone, to look at its weights
                for key, own in graphs.items():
                    self._graphs[key] = self._device.capture(partial(_run, list(map(self._bind, own))))

    def execute(self, program: str, batch: Batch) -> list[int]:
        wait_for_tokens = self._enqueue(program, batch)
        # The main program is always waited for, so that the host can time it and never runs far ahead of the device.
        if batch.sample_requests or program == MAIN_PROGRAM:
            return wait_for_tokens()
        return []

    def begin(self, program: str, batch: Batch) -> int:
        handle = next(self._handles)
        self._begun.pop(handle - 2, None)
        self._begun[handle] = self._enqueue(program, batch)
        return handle

    def finish(self, handle: int) -> list[int]:
        return self._begun.pop(handle)()

    def sample(self, sample_requests: Sequence[SampleRequest]) -> list[int]:
        with self._current():
            return self._sample(sample_requests)()

    def logits(self, row: int) -> NDArray[np.float32]:
        logits = self._plan.logits[self._last_program]
        with self._current():
            return self._device.download(self._plan.buffer(logits, row + 1)[-logits.width :])().view(np.float32)

    def matrix(self, matrix: Matrix) -> NDArray[np.float32]:
        with self._current():
            out = self._loose_buffer("matrix", matrix.size, "float32")
            rows = self._uploaded("rows", np.arange(matrix.outputs, dtype=np.int32))
            launch = embed(out, rows, rows, self._plan.weights[matrix])
            self._launcher.prepare([launch])
            self._bind(launch)()
            return self._device.download(out)().view(np.float32).reshape(matrix.outputs, -1)

    def read_kv(self, pages: Sequence[int], tokens: int, group: CacheGroup | None = None) -> list[KVRows]:
        layout = self._setup.layout
        rows = [np.empty((tokens, layout.layers[layer].row_bytes), np.uint8) for layer in layout.layers_in(group)]
        with self._current():
            for own, launch in self._transfers(pages, rows, group, reading=True):
                self._bind(launch)()
                own[:] = self._device.download(self._plan.staging[: own.size])().reshape(own.shape)
        return rows

    def write_kv(self, pages: Sequence[int], rows: Sequence[KVRows], group: CacheGroup | None = None) -> None:
        with self._current():
            for own, launch in self._transfers(pages, rows, group, reading=False):
                self._device.upload(self._plan.staging, own)
                self._bind(launch)()

    def close(self) -> None:
        self._graphs, self._begun = {}, {}
        with self._current():
            self._device.release()  # first the work that still reads the memory
            for memory in (*self._plan.weights.arena, *self._plan.arena, *self._plan.pool):
                memory.owner = None
            self._loose = {}
            self._device.release()

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._launcher.enter()
        with self._device.current():
            yield

    def _lower(self, buckets: Iterable[Bucket]) -> dict[tuple[str, Bucket], list[Command]]:
        return {key: lower(self._plan, *key) for key in product(self._plan.logits, buckets)}

    def _bind(self, command: Command) -> Work:
        return partial(command.work, self._device) if isinstance(command, Call) else self._launcher.bind(command)

    def _enqueue(self, program: str, batch: Batch) -> Tokens:
        words, buckets = self._plan.table.fill(batch.chunks, batch.hidden_state_rows)
        self._last_program = program
        with self._current():
            self._device.upload(self._plan.table.buffer, words)
            for bucket in buckets:
                self._graphs[program, bucket]()
            return self._sample(batch.sample_requests)

    def _sample(self, sample_requests: Sequence[SampleRequest]) -> Tokens:
        plan, sampler = self._plan, self._plan.sampler
        tokens = sampler.sampled[:1]  # with no draws, there is still the step to wait for
        if sample_requests:
            logits = plan.buffer(plan.logits[self._last_program], self._setup.budget.max_logit_rows)
            records, drafts = (
                self._uploaded("records", sampler.records(sample_requests)),
                any(d.draft_token >= 0 for d in sample_requests),
            )
            launches, tokens = sampler.launches(logits, records, len(sample_requests), drafts)
            _run(map(self._bind, launches))
        wait, sampled = self._device.download(tokens), len(sample_requests)
        return lambda: wait().view(np.int32)[:sampled].tolist()

    def _transfers(
        self, pages: Sequence[int], rows: Sequence[KVRows], group: CacheGroup | None, reading: bool
    ) -> Iterator[tuple[KVRows, Launch]]:
        """As many of a layer's rows as `staging` holds, and the launch that moves their pages to it or from it."""
        size = self._setup.layout.block_size
        for layer, own in zip(self._setup.layout.layers_in(group), rows, strict=True):
            step = self._plan.staging.size // (size * own.shape[1])
            for first in range(0, blocks(len(own), size), step):
                slab = own[first * size : (first + step) * size]
                numbers = self._uploaded("pages", np.array(pages[first : first + blocks(len(slab), size)], np.int32))
                yield slab, move_pages(self._plan, layer, numbers, reading)

    def _uploaded(self, name: str, words: NDArray[np.int32]) -> Buffer:
        buffer = self._loose_buffer(name, len(words), "int32")
        self._device.upload(buffer, words)
        return buffer

    def _loose_buffer(self, name: str, items: int, dtype: str) -> Buffer:
        """No graph has its address, so it can grow."""
        if name not in self._loose or self._loose[name].count < items:
            grown = Arena().reserve(name, power_of_two(items), dtype)
            self._device.allocate(grown.memory)
            self._loose[name] = grown
        return self._loose[name][:items]


def _run(works: Iterable[Work]) -> None:
    for work in works:
        work()
