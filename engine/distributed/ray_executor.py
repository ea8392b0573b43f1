"""Ranks as actors on a Ray cluster, which may span hosts. Ray ends them when the engine's process ends."""

import logging
from collections.abc import Mapping
from typing import Any

from engine.config.engine_args import EngineArgs
from engine.config.errors import BackendFailure, EngineError
from engine.distributed.executor import PEER_DEATH_WAIT_SECONDS, WorkerFailure, execute_call
from engine.distributed.worker import Worker
from engine.worker.model_runner import Placement

try:
    import ray
except ModuleNotFoundError:
    raise EngineError(
        "distributed_executor_backend is ray, which comes with Paddock's `cluster` extra: "
        "in a clone of Paddock, run `pip install '.[engine,cluster]'`"
    ) from None

PLACEMENT_SECONDS = 30


class _Actor:
    def __init__(self) -> None:
        self._worker = Worker()

    def host(self) -> str:
        return str(ray.util.get_node_ip_address())

    def execute_call(self, request: bytes) -> Any:
        return execute_call(self._worker, request)


class RayExecutor:
    shared_file: int | None = None

    def __init__(self, options: EngineArgs) -> None:
        _connect()
        count = options.tensor_parallel_size
        on_gpus = options.device.startswith(("gpu", "cuda")) if options.device else options.backend == "triton"
        cores, gpu_count = options.threads or 1, int(on_gpus)
        bundle = {"CPU": cores} | ({"GPU": gpu_count} if gpu_count else {})
        # Cards talk fastest within a host. Ranks on CPUs gain from each host's own memory bandwidth.
        self._placement = ray.util.placement_group([bundle] * count, "PACK" if on_gpus else "SPREAD")
        self._actors: list[Any] = []
        try:
            if not self._placement.wait(PLACEMENT_SECONDS):
                free = {name: ray.available_resources().get(name, 0) for name in bundle}
                raise EngineError(
                    f"Ray found no room for {count} ranks of {bundle} within {PLACEMENT_SECONDS} s; {free} is free. "
                    "Add nodes, or lower tensor_parallel_size or threads"
                )
            actor = ray.remote(num_cpus=cores, num_gpus=gpu_count)(_Actor)
            for rank in range(count):
                strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._placement, rank)
                self._actors.append(actor.options(scheduling_strategy=strategy).remote())
            hosts = self._collect({actor.host.remote(): rank for rank, actor in enumerate(self._actors)})
        except BaseException:
            self.close()
            raise
        self.placements = [Placement(rank, host, hosts.count(host)) for rank, host in enumerate(hosts)]

    def call_workers(self, requests: Mapping[int, bytes]) -> list[Any]:
        return self._collect(
            {self._actors[rank].execute_call.remote(request): rank for rank, request in requests.items()}
        )

    def close(self) -> None:
        if ray.is_initialized():
            ray.util.remove_placement_group(self._placement)  # which ends its actors

    def _collect(self, ranks: dict[Any, int]) -> list[Any]:
        answers, waiting = {}, list(ranks)
        while waiting:
            (done,), waiting = ray.wait(waiting)
            found = answers[done] = _result(done, ranks[done])
            if isinstance(found, WorkerFailure):
                if waiting and not found.refused:
                    for other in ray.wait(waiting, num_returns=len(waiting), timeout=PEER_DEATH_WAIT_SECONDS)[0]:
                        _result(other, ranks[other])
                raise found.error(ranks[done])
        return [answers[reference] for reference in ranks]


def _result(reference: Any, rank: int) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        raise BackendFailure(f"rank {rank} was lost: {error}") from None


def _connect() -> None:
    """To the cluster that the caller has joined, that RAY_ADDRESS names, or that runs on this host."""
    if not ray.is_initialized():
        try:
            ray.init("auto", logging_level=logging.WARNING)
        except ConnectionError as error:
            raise EngineError(f"no Ray cluster answers; run `ray start --head`, or set RAY_ADDRESS ({error})") from None
