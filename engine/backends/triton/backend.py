"""The triton backend. It captures a CUDA graph for every bucket at load time.

A step is then one upload, one or two graph replays, the sampling launches, and one download of the sampled tokens.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from socket import socket

import numpy as np
from numpy.typing import NDArray

from engine.backends.triton.buckets import Bucket
from engine.backends.triton.device import Device, Work
from engine.backends.triton.launch import Command, Launch, Launcher, LibraryCall, cdiv, next_power_of_2
from engine.backends.triton.lowering import copy_pages_launch, embedding_launch, launches_to_compile, lower
from engine.backends.triton.memory import Arena, Buffer
from engine.backends.triton.memory_plan import MemoryPlan
from engine.backends.triton.weights import DeviceWeights
from engine.config import CacheGroup
from engine.program.backend import AsyncBackend, BackendConfig, KVRows, RankBackend, Rendezvous
from engine.program.lora import LoraAdapter
from engine.program.ops import MAIN_PROGRAM, GatherLogits, Matrix
from engine.program.step import Batch, SampleRequest
from engine.program.weights import StoredFormat, StoredFormats, WeightSource

_PLACEHOLDER_POOL_PAGES = 1 << 20  # for the first plan, which is made before the KV cache has been sized

PendingTokens = Callable[[], list[int]]  # waits for a queued step, and returns its sampled tokens
GraphKey = tuple[str, Bucket]  # the name of a subprogram, and a bucket


class TritonBackend(RankBackend, AsyncBackend):
    supports_async = True

    def __init__(self, config: BackendConfig, device: Device, launcher: Launcher) -> None:
        self._config = config
        self._device = device
        self._launcher = launcher
        self._needs_process_group = any(isinstance(op, GatherLogits) for op in config.program.ops)
        self._graphs: dict[GraphKey, Work] = {}
        self._pending: dict[int, PendingTokens] = {}
        self._handles = itertools.count()
        self._last_program = MAIN_PROGRAM
        self._growable_buffers: dict[str, Buffer] = {}

        # This plan only estimates the memory of the activations, so it assumes the widest dtype. `load` replaces it.
        pool_sizes = dict.fromkeys(config.layout.groups, _PLACEHOLDER_POOL_PAGES)
        self._plan = MemoryPlan(config, launcher.gpu_info, lambda _: StoredFormat("float32"), pool_sizes)
        self._lower(self._plan.metadata.buckets.largest())
        self.buffer_bytes = self._plan.arena.nbytes + self._plan.weights.constant_bytes

        self.device = device.name
        target = "interpreted" if device.name == "cpu" else f"sm_{launcher.gpu_info.arch}"
        self.name = f"triton ({device.name}, {target})"

    def weight_bytes(self, stored: StoredFormats) -> int:
        return DeviceWeights(self._config, stored).arena.nbytes

    def device_memory(self) -> int | None:
        with self._on_device():
            return self._device.free_bytes()

    def join(self, rendezvous: Rendezvous, listener: socket | None) -> None:
        with self._on_device():
            self._device.join(rendezvous, listener)
        self._needs_process_group = False

    def load(
        self, weights: WeightSource, pool_sizes: Mapping[CacheGroup, int], advance: Callable[[float], None]
    ) -> None:
        plan = self._plan = MemoryPlan(self._config, self._launcher.gpu_info, weights.stored_format, pool_sizes)
        graph_commands = self._lower(plan.metadata.buckets)
        with self._on_device():
            self._launcher.compile(launches_to_compile(plan, graph_commands.values()))
            for allocation in plan.allocations():
                self._device.allocate(allocation)
            plan.weights.load(weights, self._device, self._launcher, plan.staging, advance)
            # Capturing may run the commands once, so give them a step that is all padding.
            empty_step, _ = plan.metadata.build([])
            self._device.upload(plan.metadata.buffer, empty_step)
            if self._needs_process_group:  # one of several ranks was loaded alone, to inspect its weights
                return
            for key, commands in graph_commands.items():
                bound = [self._bind(command) for command in commands]
                self._graphs[key] = self._device.capture(partial(_run_all, bound))

    def execute(self, program: str, batch: Batch) -> list[int]:
        wait_for_tokens = self._enqueue(program, batch)
        # The main program is always waited for, so that the host can time it and never runs far ahead of the device.
        if batch.sample_requests or program == MAIN_PROGRAM:
            return wait_for_tokens()
        return []

    def begin(self, program: str, batch: Batch) -> int:
        handle = next(self._handles)
        self._pending.pop(handle - 2, None)  # that handle has expired
        self._pending[handle] = self._enqueue(program, batch)
        return handle

    def finish(self, handle: int) -> list[int]:
        return self._pending.pop(handle)()

    def sample(self, sample_requests: Sequence[SampleRequest]) -> list[int]:
        with self._on_device():
            return self._enqueue_sampling(sample_requests)()

    def logits(self, row: int) -> NDArray[np.float32]:
        logits = self._plan.logits[self._last_program]
        with self._on_device():
            row_buffer = self._plan.buffer(logits, row + 1)[-logits.width :]
            return self._device.download(row_buffer)().view(np.float32)

    def matrix(self, matrix: Matrix) -> NDArray[np.float32]:
        """Dequantises the matrix by looking up each of its rows with the embedding kernel."""
        with self._on_device():
            out = self._growable_buffer("matrix", matrix.size, "float32")
            rows = self._upload_words("rows", np.arange(matrix.outputs, dtype=np.int32))
            launch = embedding_launch(out, rows, rows, self._plan.weights[matrix])
            self._launcher.compile([launch])
            self._bind(launch)()
            return self._device.download(out)().view(np.float32).reshape(matrix.outputs, -1)

    def read_kv(self, pages: Sequence[int], tokens: int, group: CacheGroup | None = None) -> list[KVRows]:
        layout = self._config.layout
        rows = [np.empty((tokens, layout.layers[layer].row_bytes), np.uint8) for layer in layout.layers_in(group)]
        with self._on_device():
            for host_rows, launch in self._page_transfers(pages, rows, group, to_staging=True):
                self._bind(launch)()
                host_rows[:] = self._device.download(self._plan.staging[: host_rows.size])().reshape(host_rows.shape)
        return rows

    def write_kv(self, pages: Sequence[int], rows: Sequence[KVRows], group: CacheGroup | None = None) -> None:
        with self._on_device():
            for host_rows, launch in self._page_transfers(pages, rows, group, to_staging=False):
                self._device.upload(self._plan.staging, host_rows)
                self._bind(launch)()

    def load_adapter(self, adapter_id: int, adapter: LoraAdapter) -> None:
        raise AssertionError("support.py refuses a program that has room for adapters")

    def unload_adapter(self, adapter_id: int) -> None:
        raise AssertionError("support.py refuses a program that has room for adapters")

    def close(self) -> None:
        self._graphs = {}
        self._pending = {}
        with self._on_device():
            self._device.release()  # waits for the work that still uses the memory
            for allocation in self._plan.allocations():
                allocation.tensor = None
            self._growable_buffers = {}
            self._device.release()

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        self._launcher.make_current()
        with self._device.current():
            yield

    def _lower(self, buckets: Iterable[Bucket]) -> dict[GraphKey, list[Command]]:
        keys = itertools.product(self._plan.program.subprograms, buckets)
        return {(subprogram, bucket): lower(self._plan, subprogram, bucket) for subprogram, bucket in keys}

    def _bind(self, command: Command) -> Work:
        if isinstance(command, LibraryCall):
            return partial(command.run, self._device)
        return self._launcher.bind(command)

    def _enqueue(self, program: str, batch: Batch) -> PendingTokens:
        words, buckets = self._plan.metadata.build(batch.chunks, batch.hidden_state_rows)
        self._last_program = program
        with self._on_device():
            self._device.upload(self._plan.metadata.buffer, words)
            for bucket in buckets:
                self._graphs[program, bucket]()
            return self._enqueue_sampling(batch.sample_requests)

    def _enqueue_sampling(self, sample_requests: Sequence[SampleRequest]) -> PendingTokens:
        plan, sampler = self._plan, self._plan.sampler
        num_requests = len(sample_requests)
        tokens = sampler.sampled[:1]  # without requests, a dummy download lets the caller wait for the step
        if sample_requests:
            logits = plan.buffer(plan.logits[self._last_program], self._config.budget.max_logit_rows)
            records = self._upload_words("records", sampler.encode(sample_requests))
            has_drafts = any(request.draft_token >= 0 for request in sample_requests)
            launches, tokens = sampler.launches(logits, records, num_requests, has_drafts)
            _run_all(map(self._bind, launches))
        wait_for_bytes = self._device.download(tokens)
        return lambda: wait_for_bytes().view(np.int32)[:num_requests].tolist()

    def _page_transfers(
        self, pages: Sequence[int], rows: Sequence[KVRows], group: CacheGroup | None, to_staging: bool
    ) -> Iterator[tuple[KVRows, Launch]]:
        """Yields as many of a layer's rows as fit the staging buffer, with the launch that copies their pages."""
        page_size = self._config.layout.block_size
        for layer, layer_rows in zip(self._config.layout.layers_in(group), rows, strict=True):
            pages_per_copy = self._plan.staging.nbytes // (page_size * layer_rows.shape[1])
            for first in range(0, cdiv(len(layer_rows), page_size), pages_per_copy):
                host_rows = layer_rows[first * page_size : (first + pages_per_copy) * page_size]
                page_ids = np.array(pages[first : first + cdiv(len(host_rows), page_size)], np.int32)
                yield host_rows, copy_pages_launch(self._plan, layer, self._upload_words("pages", page_ids), to_staging)

    def _upload_words(self, name: str, words: NDArray[np.int32]) -> Buffer:
        buffer = self._growable_buffer(name, len(words), "int32")
        self._device.upload(buffer, words)
        return buffer

    def _growable_buffer(self, name: str, count: int, dtype: str) -> Buffer:
        """Returns a buffer that is reallocated when it is too small. No graph may capture its address."""
        if name not in self._growable_buffers or self._growable_buffers[name].count < count:
            buffer = Arena().reserve(name, next_power_of_2(count), dtype)
            self._device.allocate(buffer.allocation)
            self._growable_buffers[name] = buffer
        return self._growable_buffers[name][:count]


def _run_all(works: Iterable[Work]) -> None:
    for work in works:
        work()
