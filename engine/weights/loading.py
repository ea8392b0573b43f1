"""Opens a checkpoint's weight files, and recognises how the weights in them are stored."""

import os
from pathlib import Path
from typing import Protocol, runtime_checkable

from engine.config import JsonConfig
from engine.program.weights import StoredFormat, TensorNames
from engine.weights.checkpoint import Checkpoint
from engine.weights.fp8 import Fp8
from engine.weights.quantization import read_quantization_config
from engine.weights.safetensors_files import list_tensors
from engine.weights.stored import CheckpointTensors, WeightFiles


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    name = os.fspath(model)
    if _is_gguf(name):
        from engine.weights.gguf.checkpoint import GgufCheckpoint  # other checkpoints need not wait for this

        return GgufCheckpoint(name, revision)
    return Checkpoint(model, revision)


def _is_gguf(name: str) -> bool:
    """A file may lack the suffix, as those in Ollama's store do. pathlib would raise here for an odd name."""
    path = os.path.expanduser(name)  # noqa: PTH111
    if name.endswith(".gguf"):
        return not os.path.isdir(path)  # noqa: PTH112
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # noqa: PTH113
        return False
    with Path(path).open("rb") as file:
        return file.read(4) == b"GGUF"


@runtime_checkable
class SelfDescribingCheckpoint(Protocol):
    """A checkpoint whose files say how each weight is quantised, as GGUF files do."""

    @property
    def narrowest_format(self) -> StoredFormat: ...

    def weight_files(self) -> WeightFiles: ...


def narrowest_format(checkpoint: Checkpoint, config: JsonConfig) -> StoredFormat:
    """Returns a format that no matrix is smaller than, without downloading any weights."""
    if isinstance(checkpoint, SelfDescribingCheckpoint):
        return checkpoint.narrowest_format
    quantization = read_quantization_config(config)
    return quantization.narrowest_format if quantization else StoredFormat("bfloat16")


def open_weight_files(checkpoint: Checkpoint, config: JsonConfig, names: TensorNames) -> WeightFiles:
    """Downloads the weights if necessary, and lists them."""
    if isinstance(checkpoint, SelfDescribingCheckpoint):
        return checkpoint.weight_files()
    arrays = list_tensors(checkpoint)
    tensors = CheckpointTensors({names.rename(name): array for name, array in arrays.items()})
    # Older checkpoints of NVIDIA's Model Optimizer have FP8 matrices, but no quantization_config.
    quantization = read_quantization_config(config) or Fp8()
    quantized = quantization.combine(tensors)
    return WeightFiles(arrays, {**tensors.remaining, **quantized})
