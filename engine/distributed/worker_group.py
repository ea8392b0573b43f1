"""Drives all ranks as one. The first failure ends them all, and is the answer to every later call."""

import math
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.config import CacheGroup, CacheLayout
from engine.config.errors import BackendFailure, EngineError
from engine.distributed.executor import Executor, encode_call
from engine.program.backend import AsyncBackend, Backend, KVRows, Rendezvous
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
    """Starts as a ModelRunner does, and is then the Backend."""

    def __init__(self, engine_config: EngineConfig) -> None:
        self._engine_config, self._executor = engine_config, _create_executor(engine_config)
        self._end = weakref.finalize(self, self._executor.close)
        # Ctrl-C lands in the main thread. There it could fall between two ranks' requests, and leave them out of step.
        self._rpc_thread = ThreadPoolExecutor(1, "ranks")
        self._failures: list[Exception] = []
        self._timeout = math.inf  # to download and load a model may take any time
        self.name, self.supports_async = "", False

    def memory_requirements(self) -> list[MemoryRequirement]:
        placements = self._executor.placements
        opened = self._call(
            {placement.rank: encode_call("open", self._engine_config, placement) for placement in placements}
        )
        names, (self.supports_async, *_) = zip(*opened, strict=True)
        if len({name.split()[0] for name in names}) > 1:
            raise EngineError(f"the ranks chose different backends ({', '.join(names)}); name one in `backend`")
        self.name = f"{names[0]} x {len(placements)} ranks"
        return [requirement for own in self._call_all("runner.memory_requirements") for requirement in own]

    def fetch_weights(self) -> list[MemoryRequirement]:
        return [requirement for own in self._call_all("runner.fetch_weights") for requirement in own]

    def stored_head_differs(self) -> bool:
        return any(self._call_all("runner.stored_head_differs"))

    def load(self, pool_sizes: Mapping[CacheGroup, int], advance: Callable[[float], None]) -> Backend:
        placements, key = self._executor.placements, secrets.token_bytes()
        (port,) = self._call({0: encode_call("listen", placements[0].host)})
        all_rendezvous = (
            Rendezvous(placement.rank, len(placements), placements[0].host, port, key, self._executor.shared_file)
            for placement in placements
        )
        self._call({rendezvous.rank: encode_call("join", rendezvous) for rendezvous in all_rendezvous})
        self._call_all("load", pool_sizes)
        self._timeout = self._engine_config.options.step_timeout
        return self

    def execute(self, program: str, batch: Batch) -> list[int]:
        """Only the first rank has all logits, so only it samples."""
        without_sampling = encode_call("backend.execute", program, batch._replace(sample_requests=()))
        calls = dict.fromkeys(range(len(self._executor.placements)), without_sampling)
        calls[0] = encode_call("backend.execute", program, batch)
        tokens: list[int] = self._call(calls)[0]
        return tokens

    def begin(self, program: str, batch: Batch) -> int:
        """Every rank samples, and gets the same tokens, since the next batch may need them before the host has them."""
        return int(self._call_all("backend.begin", program, batch)[0])

    def finish(self, handle: int) -> list[int]:
        return list(self._call_first("backend.finish", handle))

    def sample(self, sample_requests: Sequence[SampleRequest]) -> list[int]:
        return list(self._call_first("backend.sample", sample_requests))

    def logits(self, row: int) -> NDArray[np.float32]:
        return np.asarray(self._call_first("backend.logits", row))

    def read_kv(self, pages: Sequence[int], tokens: int, group: CacheGroup | None = None) -> list[KVRows]:
        """Joins the ranks' KV heads into the unsharded model's rows, which any number of ranks can then take."""
        parts_by_rank = self._row_parts(group)
        joined = [np.empty((tokens, part.stop), np.uint8) for part in parts_by_rank[-1]]
        # Ranks that hold the same KV heads have the same rows, so only one of them is asked.
        rank_by_parts = {
            tuple((part.start, part.stop) for part in parts): rank for rank, parts in enumerate(parts_by_rank)
        }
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

    def weights_digest(self) -> str:
        return str(self._call_first("runner.weights_digest"))

    def check(self) -> None:
        """Raises if a rank has died, which would otherwise wait for the next step to show."""
        self._call_all("ping")

    def close(self) -> None:
        self._end()
        self._rpc_thread.shutdown()

    def _row_parts(self, group: CacheGroup | None) -> list[list[slice]]:
        """Returns, for each rank and each layer of `group`, which bytes of the unsharded row the rank holds."""
        return [[parts[layer] for layer in layout.layers_in(group)] for layout, parts in self._rank_layouts]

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

    def _call(self, requests: Mapping[int, bytes]) -> list[Any]:
        """Seconds are counted, not read off a clock, so that a pause of the whole machine is not taken for a hang."""
        answers = self._rpc_thread.submit(_deliver, self._executor, requests, self._failures)
        waited, interval = 0.0, min(self._timeout, 1.0)
        while not wait([answers], interval).done:
            waited += interval
            if waited >= self._timeout:
                message = f"a step took over {self._timeout:g} s, the --step-timeout, so a rank has probably hung"
                self._failures.append(BackendFailure(message))
                self._executor.close()
                raise self._failures[0]
        return answers.result()


def _deliver(executor: Executor, requests: Mapping[int, bytes], failures: list[Exception]) -> list[Any]:
    if not failures:
        try:
            return executor.call_workers(requests)
        except Exception as error:
            failures.append(error)
            executor.close()
    raise failures[0].with_traceback(None)
