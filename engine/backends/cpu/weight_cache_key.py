"""Computes the key under which the weight cache stores a rank's packed weights."""

import hashlib
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from engine.backends.cpu.context import NativeContext
from engine.program.backend import BackendConfig
from engine.program.ops import Matrix, Norm, Tensor

# The packages whose code can change the packed bytes, relative to `engine/`.
_PACKING_CODE = ("backends/cpu", "config", "models", "program", "weights")


def weight_cache_key(
    fingerprint: str,
    context: NativeContext,
    config: BackendConfig,
    plan: Mapping[Matrix, tuple[Any, int]],
    input_norms: Mapping[Tensor, Norm | None],
) -> str:
    """Hashes all that decides the packed bytes. `fingerprint` is the weight source's, and `plan` is `plan_matrices`'s.

    Each matrix names this rank's shard of its tensors, so ranks get different keys.
    """
    facts = context.build_key, context.instruction_set, config.dtype, config.quantization, os.geteuid()
    digest = hashlib.sha256(repr((fingerprint, _code_digest(), facts)).encode())
    for matrix, (packed, num_bytes) in plan.items():
        digest.update(repr((matrix, input_norms.get(matrix.parts[0]), packed.storage, num_bytes)).encode())
    return digest.hexdigest()


@cache
def _code_digest() -> str:
    """Hashes the Python code that reads and packs weights. A version number would miss the edits in a checkout."""
    engine_folder = Path(__file__).parents[2]
    digest = hashlib.sha256(np.__version__.encode())
    for package in _PACKING_CODE:
        for path in sorted((engine_folder / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
