"""Runs the ranks as actors on a Ray cluster, which may span hosts. Ray ends them when the engine's process ends."""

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

PLACEMENT_SECONDS = 30  # how long to wait for the cluster to have room for all ranks


class _Actor:
    """The Ray actor that holds one rank's Worker."""

    def __init__(self) -> None:
        self._worker = Worker()

    def host(self) -> str:
        return str(ray.util.get_node_ip_address())

    def execute_call(self, call: bytes) -> Any:
        return execute_call(self._worker, call)


class RayExecutor:
    """Reserves one bundle of a Ray placement group for each rank, and starts the rank's actor in it."""

    shared_file: int | None = None  # ranks on different hosts cannot share memory

    def __init__(self, options: EngineArgs) -> None:
        _connect_to_cluster()
        num_ranks = options.tensor_parallel_size
        uses_gpus = options.device.startswith(("gpu", "cuda")) if options.device else options.backend == "triton"
        bundle = {"CPU": options.threads or 1}
        if uses_gpus:
            bundle["GPU"] = 1
        # GPUs communicate fastest within a host. Ranks on CPUs gain from the memory bandwidth of each further host.
        strategy = "PACK" if uses_gpus else "SPREAD"
        self._placement_group = ray.util.placement_group([bundle] * num_ranks, strategy)
        self._actors: list[Any] = []
        try:
            self._start_actors(num_ranks, bundle)
            hosts = _gather_results({actor.host.remote(): rank for rank, actor in enumerate(self._actors)})
        except BaseException:
            self.close()
            raise
        self.placements = [
            Placement(rank, host, ranks_on_host=hosts.count(host), local_rank=hosts[:rank].count(host))
            for rank, host in enumerate(hosts)
        ]

    def call_workers(self, calls: Mapping[int, bytes]) -> list[Any]:
        rank_by_future = {self._actors[rank].execute_call.remote(call): rank for rank, call in calls.items()}
        return _gather_results(rank_by_future)

    def close(self) -> None:
        if ray.is_initialized():
            ray.util.remove_placement_group(self._placement_group)  # this also ends the group's actors

    def _start_actors(self, num_ranks: int, bundle: dict[str, int]) -> None:
        if not self._placement_group.wait(PLACEMENT_SECONDS):
            free = {resource: ray.available_resources().get(resource, 0) for resource in bundle}
            raise EngineError(
                f"Ray found no room for {num_ranks} ranks of {bundle} each within {PLACEMENT_SECONDS} s; "
                f"{free} is free on all nodes together. Add nodes, or lower tensor_parallel_size or threads"
            )
        actor_class = ray.remote(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0))(_Actor)
        for rank in range(num_ranks):
            strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._placement_group, rank)
            self._actors.append(actor_class.options(scheduling_strategy=strategy).remote())


def _gather_results(rank_by_future: dict[Any, int]) -> list[Any]:
    """Returns the futures' results in order, or raises as soon as one of them fails."""
    results = {}
    pending = list(rank_by_future)
    while pending:
        (future,), pending = ray.wait(pending)
        rank = rank_by_future[future]
        result = _get_result(future, rank)
        if isinstance(result, WorkerFailure):
            if pending and not result.is_bad_input:
                # If another rank has died, that is the real cause, and getting its result raises.
                finished, _ = ray.wait(pending, num_returns=len(pending), timeout=PEER_DEATH_WAIT_SECONDS)
                for other in finished:
                    _get_result(other, rank_by_future[other])
            raise result.to_exception(rank)
        results[future] = result
    return [results[future] for future in rank_by_future]


def _get_result(future: Any, rank: int) -> Any:
    try:
        return ray.get(future)
    except ray.exceptions.RayError as error:
        raise BackendFailure(f"rank {rank} was lost: {error}") from None


def _connect_to_cluster() -> None:
    """Connects to the cluster that RAY_ADDRESS names or that runs on this host, unless the caller has joined one."""
    if not ray.is_initialized():
        try:
            ray.init("auto", logging_level=logging.WARNING)
        except ConnectionError as error:
            raise EngineError(f"no Ray cluster answers; run `ray start --head`, or set RAY_ADDRESS ({error})") from None
