"""What a weight source knows about one of a checkpoint's weights, whatever the container and the quantisation."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from engine.config import EngineError
from engine.program.weights import StoredFormat
from engine.weights.safetensors_files import StoredTensor


class EncodedWeight(Protocol):
    """A weight that is not simply an array in a file, because it is quantised or its rows are in another order."""

    @property
    def path(self) -> Path: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def stored_format(self, columns: range) -> StoredFormat:
        """Returns the format of a shard that has these columns."""

    def read(self, ranges: Sequence[range]) -> NDArray[Any]:
        """Returns the dequantised values of a slice, which is given as one range for each dimension."""


StoredWeight = StoredTensor | EncodedWeight


class WeightFiles(NamedTuple):
    arrays: Mapping[str, StoredTensor]  # as the files list them
    weights: Mapping[str, StoredWeight]  # by the names that the model's `forward` uses
    all_must_be_used: bool = False  # true for a format whose converter drops the tensors that a model does not read


class Quantization(Protocol):
    """One method of quantisation, with the settings that a checkpoint's config gives it."""

    @property
    def narrowest_format(self) -> StoredFormat:
        """A format that no matrix of the checkpoint is smaller than."""

    def combine(self, tensors: "CheckpointTensors") -> Mapping[str, EncodedWeight]:
        """Takes the tensors that make up each quantised weight, and returns those weights by their usual names."""


class CheckpointTensors:
    """The tensors in a checkpoint's files that no quantised weight has claimed yet."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self.remaining = dict(tensors)

    def modules_with(self, suffix: str) -> list[str]:
        """Returns the names that end in `suffix`, without that suffix."""
        return [name.removesuffix(suffix) for name in self.remaining if name.endswith(suffix)]

    def take(self, name: str, dtypes: Collection[str], shape: Sequence[int | None] | None = None) -> StoredTensor:
        """Removes and returns a tensor, after checking it. A size of None in `shape` matches any size but 0."""
        if name not in self.remaining:
            raise EngineError(f"the checkpoint lacks the tensor {name}, which its quantisation calls for")
        tensor = self.remaining.pop(name)
        if tensor.dtype not in dtypes:
            raise EngineError(f"{tensor.path}: {name} is {tensor.dtype}; expected {' or '.join(dtypes)}")
        if 0 in tensor.shape or (shape is not None and not _matches(tensor.shape, shape)):
            expected = ", ".join(str(size or "any") for size in shape or [None])
            raise EngineError(
                f"{tensor.path}: {name} has shape {tensor.shape}, but its quantisation implies ({expected})"
            )
        return tensor

    def discard(self, *names: str) -> None:
        for name in names:
            self.remaining.pop(name, None)


def _matches(shape: Sequence[int], pattern: Sequence[int | None]) -> bool:
    return len(shape) == len(pattern) and all(
        wanted in (None, size) for size, wanted in zip(shape, pattern, strict=True)
    )
