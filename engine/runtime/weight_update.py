"""Replaces the weights of an idle engine core with those in another folder, as RL training does after each round.

New ranks load the new weights, and then take the place of the old ones. So no backend needs code for this.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from engine.config import CacheGroup, EngineError, ModelConfig
from engine.config.errors import BackendFailure
from engine.program.backend import Backend
from engine.runtime.core import EngineCore
from engine.runtime.image_encoder import ImageEncoder
from engine.runtime.runners import create_runner, fetch_weights
from engine.speculative.mtp import MtpProposer
from engine.weights.checkpoint import Checkpoint
from engine.weights.safetensors_files import StoredTensor, list_tensors
from engine.worker.model_runner import EngineConfig
from engine.worker.sizing import MemoryRequirement, pool_bytes

# For each dtype of safetensors: the integer type of its size, and the bits that are all set in a NaN or an infinity.
_NON_FINITE_BITS = {
    "F32": (np.uint32, 0x7F800000),
    "F16": (np.uint16, 0x7C00),
    "BF16": (np.uint16, 0x7F80),
    "F8_E4M3": (np.uint8, 0x7F),
}
_VALUES_PER_READ = 1 << 20


def update_weights(engine: EngineCore, folder: str | os.PathLike[str]) -> None:
    """Loads the checkpoint in `folder`, and clears the prefix cache. The core must have no unfinished completion.

    After an EngineError, the old weights still serve. If memory does not hold both sets of weights, the old set is
    freed once the new files have passed every check, and a failure after that is a BackendFailure.
    """
    assert not engine.active_completions, "weights are replaced only between requests"
    engine_config = _read_config(engine.engine_config, Path(folder))
    _check_finite(engine_config.checkpoint)
    pool_sizes = {group: pool.size for group, pool in engine.scheduler.kv_cache.pools.items()}

    old_weights_are_freed = False
    image_encoder = ImageEncoder.create(engine_config)
    runner = create_runner(engine_config)
    try:
        runner.memory_requirements()
        engine_config, runner, requirements = fetch_weights(engine_config, runner)
        if image_encoder:
            image_encoder.fetch_weights()
            image_encoder.load()
        if not _fits_beside_old_weights(requirements, pool_sizes):
            old_weights_are_freed = True
            engine.backend.close()
        backend = runner.load(pool_sizes, lambda _: None)
    except BaseException as error:
        runner.close()
        if not isinstance(error, EngineError | BackendFailure | MemoryError):
            raise
        if old_weights_are_freed:
            raise BackendFailure(f"the old weights were freed, and the new ones failed to load: {error}") from None
        raise EngineError(str(error) or "out of memory") from None

    if not old_weights_are_freed:
        engine.backend.close()
    if engine.image_encoder:
        engine.image_encoder.close()
    engine.image_encoder = image_encoder
    _switch_to(engine, engine_config, backend)
    engine.weight_bytes = sum(requirement.weight_bytes for requirement in requirements)


def _read_config(current: EngineConfig, folder: Path) -> EngineConfig:
    if current.options.role != "mixed":
        raise EngineError("the weights of a prefill node or a decode node cannot be replaced; restart both nodes")
    if not os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir raises for a very long name
        raise EngineError(f"{folder} is not a folder; expected one with config.json and safetensors files")
    # Each round of training has new weights, which would only push useful entries out of the weight cache.
    options = replace(current.options, enable_weight_cache=False)
    engine_config = EngineConfig.read(Checkpoint(folder.absolute()), options)

    old_model, new_model = current.plan().model, engine_config.plan().model
    differences = []
    for field in fields(ModelConfig):
        if field.name != "tied_embeddings" and getattr(old_model, field.name) != getattr(new_model, field.name):
            differences.append(field.name)
    if current.image_config() != engine_config.image_config():
        differences.append("how it takes images")
    if differences:
        raise EngineError(
            f"{folder} holds another kind of model, which differs in {', '.join(differences)}; "
            "only the weights can change without a restart"
        )
    return engine_config


def _check_finite(checkpoint: Checkpoint) -> None:
    """A training run that has diverged saves a well-formed checkpoint, with which every request would get nonsense."""
    for name, tensor in list_tensors(checkpoint).items():
        if tensor.dtype in _NON_FINITE_BITS and not _is_finite(tensor):
            raise EngineError(f"{tensor.path}: {name} has a NaN or an infinity; the training may have diverged")


def _is_finite(tensor: StoredTensor) -> bool:
    integer_type, non_finite_bits = _NON_FINITE_BITS[tensor.dtype]
    size = math.prod(tensor.shape)
    flat = tensor.reshaped(size)
    for start in range(0, size, _VALUES_PER_READ):
        bits = flat.read_rows(range(start, min(start + _VALUES_PER_READ, size))).view(integer_type)
        if np.any((bits & non_finite_bits) == non_finite_bits):
            return False
    return True


def _fits_beside_old_weights(requirements: Sequence[MemoryRequirement], pool_sizes: Mapping[CacheGroup, int]) -> bool:
    """On a host, a new KV pool takes no memory until it is written, which is after the old one has been freed."""
    needed_bytes = dict.fromkeys((requirement.memory_domain for requirement in requirements), 0)
    for requirement in requirements:
        needed_bytes[requirement.memory_domain] += requirement.weight_bytes + requirement.buffer_bytes
        if not requirement.on_host:
            needed_bytes[requirement.memory_domain] += pool_bytes(requirement.layout, pool_sizes)
    return all(needed_bytes[requirement.memory_domain] <= requirement.memory for requirement in requirements)


def _switch_to(engine: EngineCore, engine_config: EngineConfig, backend: Backend) -> None:
    engine.engine_config = engine_config
    engine.program = engine_config.program(engine_config.plan())
    engine.backend = backend
    engine.adapters.move_to(backend)
    if engine.speculator and engine_config.options.uses_mtp:
        engine.speculator.proposer = MtpProposer(backend)
    engine.scheduler.kv_cache.clear_prefix_cache()
