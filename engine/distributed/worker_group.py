"""Presents all ranks as one backend. The first failure ends every rank, and each later call raises it again."""

import math
import secrets
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.config import CacheGroup, CacheLayout
from engine.config.errors import BackendFailure, EngineError
from engine.distributed.batch_delta import BatchEncoder
from engine.distributed.executor import Executor, encode_call
from engine.program.backend import AsyncBackend, Backend, KVRows, Rendezvous
from engine.program.lora import LoraAdapter
from engine.program.step import Batch, SampleRequest
from engine.worker.model_runner import EngineConfig
from engine.worker.sizing import MemoryRequirement


def _create_executor(engine_config: EngineConfig) -> Executor:
    if engine_config.options.distributed_executor_backend == "ray":
        from engine.distributed.ray_executor import RayExecutor

        return RayExecutor(engine_config.options)
    from engine.distributed.multiproc_executor import MultiprocExecutor

    return MultiprocExecutor(engine_config.options.tensor_parallel_size)


class WorkerGroup(AsyncBackend):
    """Has the start-up methods of a ModelRunner. After `load`, the same object is the engine core's backend."""

    def __init__(self, engine_config: EngineConfig) -> None:
        self.name = ""  # memory_requirements sets these two, from the ranks' backends
        self.supports_async = False
        self._engine_config = engine_config
        self._executor = _create_executor(engine_config)
        self._close_executor = weakref.finalize(self, self._executor.close)
        # Calls are sent from another thread, because Ctrl-C interrupts the main thread. An interrupt between the calls
        # to two ranks would leave the ranks out of step.
        self._rpc_thread = ThreadPoolExecutor(1, "ranks")
        self._encoder = BatchEncoder()
        self._failures: list[Exception] = []  # only the first is raised
        self._timeout = math.inf  # step_timeout applies after `load`, since downloading and loading may take any time

    def memory_requirements(self) -> list[MemoryRequirement]:
        """Creates each rank's backend, and returns a lower bound of each rank's memory requirements."""
        placements = self._executor.placements
        calls = {placement.rank: encode_call("open", self._engine_config, placement) for placement in placements}
        backend_names, async_support = zip(*self._call(calls), strict=True)
        backend_kinds = {name.split()[0] for name in backend_names}
        if len(backend_kinds) > 1:
            raise EngineError(
                f"the ranks chose different backends ({', '.join(backend_names)}); choose one with the `backend` option"
            )
        self.name = f"{backend_names[0]} x {len(placements)} ranks"
        self.supports_async = async_support[0]
        return list(chain.from_iterable(self._call_all("runner.memory_requirements")))

    def fetch_weights(self) -> list[MemoryRequirement]:
        return list(chain.from_iterable(self._call_all("runner.fetch_weights")))

    def stored_head_differs(self) -> bool:
        return any(self._call_all("runner.stored_head_differs"))

    def load(self, pool_sizes: Mapping[CacheGroup, int], advance: Callable[[float], None]) -> Backend:
        self._connect_ranks()
        self._call_all("load", pool_sizes)
        self._timeout = self._engine_config.options.step_timeout
        return self

    def execute(self, program: str, batch: Batch) -> list[int]:
        """Runs the batch on every rank. Only the first rank has all logits, so only that rank samples."""
        with self._batch_encoder() as encoder:
            delta = encoder.encode_batch(program, batch, all_ranks_sample=False)
            without_sampling = encode_call("execute", delta.without_sampling())
            calls = dict.fromkeys(range(len(self._executor.placements)), without_sampling)
            calls[0] = encode_call("execute", delta)
            tokens: list[int] = self._call(calls)[0]
        return tokens

    def begin(self, program: str, batch: Batch) -> int:
        """Queues the batch. All ranks sample the same tokens, as the next batch may need them before the host does."""
        with self._batch_encoder() as encoder:
            return int(self._call_all("begin", encoder.encode_batch(program, batch, all_ranks_sample=True))[0])

    def finish(self, handle: int) -> list[int]:
        return list(self._call_first("backend.finish", handle))

    def sample(self, sample_requests: Sequence[SampleRequest]) -> list[int]:
        with self._batch_encoder() as encoder:
            return list(self._call_first("sample", encoder.encode_sampling(sample_requests, all_ranks_sample=False)))

    def logits(self, row: int) -> NDArray[np.float32]:
        return np.asarray(self._call_first("backend.logits", row))

    def read_kv(self, pages: Sequence[int], tokens: int, group: CacheGroup | None = None) -> list[KVRows]:
        """Joins the ranks' KV heads into the unsharded model's rows, which a node with any number of ranks can read."""
        parts_by_rank = self._row_parts(group)
        joined = [np.empty((tokens, part.stop), np.uint8) for part in parts_by_rank[-1]]
        # Ranks that hold the same KV heads have the same rows, so only one of them is asked.
        rank_by_parts = {}
        for rank, parts in enumerate(parts_by_rank):
            bounds = tuple((part.start, part.stop) for part in parts)
            rank_by_parts[bounds] = rank
        calls = dict.fromkeys(rank_by_parts.values(), encode_call("backend.read_kv", pages, tokens, group))
        for rank, rank_rows in zip(calls, self._call(calls), strict=True):
            for layer_rows, part, shard in zip(joined, parts_by_rank[rank], rank_rows, strict=True):
                layer_rows[:, part] = shard
        return joined

    def write_kv(self, pages: Sequence[int], rows: Sequence[KVRows], group: CacheGroup | None = None) -> None:
        calls = {}
        for rank, parts in enumerate(self._row_parts(group)):
            shards = [layer_rows[:, part] for layer_rows, part in zip(rows, parts, strict=True)]
            calls[rank] = encode_call("backend.write_kv", pages, shards, group)
        self._call(calls)

    def load_adapter(self, adapter_id: int, adapter: LoraAdapter) -> None:
        self._call_all("backend.load_adapter", adapter_id, adapter)

    def unload_adapter(self, adapter_id: int) -> None:
        self._call_all("backend.unload_adapter", adapter_id)

    def weights_digest(self) -> str:
        return str(self._call_first("runner.weights_digest"))

    def check(self) -> None:
        """Raises if a rank has died. Without this call, only the next step would notice."""
        self._call_all("ping")

    def close(self) -> None:
        self._close_executor()
        self._rpc_thread.shutdown()

    @contextmanager
    def _batch_encoder(self) -> Iterator[BatchEncoder]:
        """Lends the encoder for one call. If Ctrl-C interrupts that, a new encoder takes over and sends everything.

        The old one might remember a batch that the ranks never received.
        """
        encoder, self._encoder = self._encoder, BatchEncoder()
        yield encoder
        self._encoder = encoder

    def _connect_ranks(self) -> None:
        """Has the first rank listen, and every rank join it with a key that is new for this group."""
        placements = self._executor.placements
        host = placements[0].host
        port = self._call_first("listen", host)
        key = secrets.token_bytes()
        calls = {}
        for placement in placements:
            rendezvous = Rendezvous(placement.rank, len(placements), host, port, key, self._executor.shared_file)
            calls[placement.rank] = encode_call("join", rendezvous)
        self._call(calls)

    def _row_parts(self, group: CacheGroup | None) -> list[list[slice]]:
        """Returns, for each rank and each layer of `group`, which bytes of the unsharded row the rank holds."""
        parts_by_rank = []
        for layout, parts in self._rank_layouts:
            parts_by_rank.append([parts[layer] for layer in layout.layers_in(group)])
        return parts_by_rank

    @cached_property
    def _rank_layouts(self) -> list[tuple[CacheLayout, list[slice]]]:
        layouts = []
        for plan in self._engine_config.plan(0).all_ranks():
            layout = self._engine_config.layout(plan)
            layouts.append((layout, layout.row_parts(plan)))
        return layouts

    def _call_first(self, method: str, *arguments: object) -> Any:
        return self._call({0: encode_call(method, *arguments)})[0]

    def _call_all(self, method: str, *arguments: object) -> list[Any]:
        return self._call(dict.fromkeys(range(len(self._executor.placements)), encode_call(method, *arguments)))

    def _call(self, calls: Mapping[int, bytes]) -> list[Any]:
        """Runs each rank's encoded call, and returns the results in order. A call that times out ends all ranks."""
        future = self._rpc_thread.submit(_call_unless_failed, self._executor, calls, self._failures)
        # Waits are counted instead of read from a clock, so that a suspended machine is not mistaken for a hung rank.
        poll_seconds = min(self._timeout, 1.0)
        waited_seconds = 0.0
        while not wait([future], poll_seconds).done:
            waited_seconds += poll_seconds
            if waited_seconds >= self._timeout:
                message = (
                    f"a step took over {self._timeout:g} s, so a rank has probably hung; "
                    "if a step can take that long, raise --step-timeout"
                )
                self._failures.append(BackendFailure(message))
                self._executor.close()
                raise self._failures[0]
        return future.result()


def _call_unless_failed(executor: Executor, calls: Mapping[int, bytes], failures: list[Exception]) -> list[Any]:
    """Runs on the RPC thread. It is not a method, so that it cannot keep a dropped WorkerGroup alive."""
    if not failures:
        try:
            return executor.call_workers(calls)
        except Exception as error:
            failures.append(error)
            executor.close()
    raise failures[0].with_traceback(None)
