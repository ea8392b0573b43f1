"""Large random bf16 checkpoints, quickly: every matrix is a stretch of one pool of noise."""

import math
from pathlib import Path

import ml_dtypes
import numpy as np

from tests.regression.checkpoints import Case


def write(case: Case, folder: Path) -> int:
    """Returns the number of parameters."""
    random, shapes = np.random.default_rng(0), case.shapes()
    noise = (random.standard_normal(2 * max(map(math.prod, shapes.values())), np.float32) / 50).astype(
        ml_dtypes.bfloat16
    )

    def values(name: str, shape: tuple[int, ...]) -> np.ndarray:
        start = random.integers(len(noise) // 2)
        return np.ones(shape, noise.dtype) if "norm" in name else noise[start : start + math.prod(shape)].reshape(shape)

    case.write(folder, {name: values(name, shape) for name, shape in shapes.items()})
    return sum(map(math.prod, shapes.values()))
