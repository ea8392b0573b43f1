"""Large random bf16 checkpoints, quickly: every matrix is a stretch of one pool of noise."""

import math
from pathlib import Path

import ml_dtypes
import numpy as np

from tests.regression.checkpoints import Case

_DRAWN_VALUES = 4_999_999  # a prime, so that no two rows of a matrix start at the same place in the repeated noise


def write(case: Case, folder: Path) -> int:
    """Returns the number of parameters."""
    random, shapes = np.random.default_rng(0), case.shapes()
    sampled = (random.standard_normal(_DRAWN_VALUES, np.float32) / 50).astype(ml_dtypes.bfloat16)
    noise = np.resize(sampled, 2 * max(map(math.prod, shapes.values())))

    def values(name: str, shape: tuple[int, ...]) -> np.ndarray:
        start = random.integers(len(noise) // 2)
        return np.ones(shape, noise.dtype) if "norm" in name else noise[start : start + math.prod(shape)].reshape(shape)

    case.write(folder, {name: values(name, shape) for name, shape in shapes.items()})
    return sum(map(math.prod, shapes.values()))
