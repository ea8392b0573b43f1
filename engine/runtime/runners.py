"""Creates the runner of a model's ranks, and has it fetch the weights. Start-up and weight updates both do this."""

from typing import NamedTuple

from engine.distributed.worker_group import WorkerGroup
from engine.worker.model_runner import EngineConfig, ModelRunner, Placement
from engine.worker.sizing import MemoryRequirement

Runner = ModelRunner | WorkerGroup


class FetchedModel(NamedTuple):
    """A model whose weights have been downloaded and checked, but not yet loaded."""

    engine_config: EngineConfig
    runner: Runner
    requirements: list[MemoryRequirement]


def create_runner(engine_config: EngineConfig) -> Runner:
    """A single rank runs in this process, unless Ray is to place it."""
    options = engine_config.options
    if options.tensor_parallel_size == 1 and options.distributed_executor_backend == "mp":
        return ModelRunner(engine_config, Placement())
    return WorkerGroup(engine_config)


def fetch_weights(engine_config: EngineConfig, runner: Runner) -> FetchedModel:
    """Takes a runner whose `memory_requirements` has been called.

    Only the weights can show that a head is not tied to the embedding although the config says so. The runner is then
    closed, and the result has a new one.
    """
    requirements = runner.fetch_weights()
    if not runner.stored_head_differs():
        return FetchedModel(engine_config, runner, requirements)

    runner.close()
    untied_config = engine_config.untied()
    untied_runner = create_runner(untied_config)
    try:
        untied_runner.memory_requirements()
        return FetchedModel(untied_config, untied_runner, untied_runner.fetch_weights())
    except BaseException:
        untied_runner.close()
        raise
