"""The ops that every backend runs. The number of tokens is left open."""

from dataclasses import dataclass
from typing import Literal

from engine.spec import HeadAttention, Rope


@dataclass(frozen=True, eq=False)
class Value:
    """A float32 matrix with a row for each token of the step, or for each token that needs logits."""

    width: int
    rows: Literal["tokens", "logits"] = "tokens"


@dataclass(frozen=True)
class Tensor:
    """A tensor that the checkpoint must hold."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Matrix:
    """Checkpoint matrices, one above the other, that are multiplied as one."""

    parts: tuple[Tensor, ...]
    gated: bool = False  # a gate and an up projection, which give silu(gate) * up
    vocabulary: bool = False  # a row for each token

    @property
    def columns(self) -> int:
        return self.parts[0].shape[1]

    @property
    def outputs(self) -> int:
        return sum(part.shape[0] for part in self.parts) // (2 if self.gated else 1)


@dataclass(frozen=True)
class Norm:
    """RMSNorm."""

    gain: Tensor
    eps: float


@dataclass(frozen=True)
class Embed:
    out: Value
    table: Matrix


@dataclass(frozen=True)
class Angles:
    """Each token's RoPE cosines, then its sines."""

    out: Value
    rope: Rope


@dataclass(frozen=True)
class Linear:
    """out = residual + (matrix @ norm(x) + bias), with the matrix's gate applied before the residual."""

    out: Value
    x: Value
    matrix: Matrix
    bias: tuple[Tensor, ...]  # one for each of the matrix's parts, or none
    norm: Norm | None
    residual: Value | None


@dataclass(frozen=True)
class Attention:
    """Turns [Q | K | V] to each token's position, writes K and V to the layer's cache, and attends over it."""

    out: Value
    qkv: Value
    angles: Value
    layer: int
    spec: HeadAttention
    kv_map: tuple[int, ...]  # ShardPlan.kv_map
    qk_norm: tuple[Norm, Norm] | None  # of each query head and each key head, before RoPE
    interleaved: bool  # RoPE pairs neighbouring dimensions, not the two halves


@dataclass(frozen=True)
class Select:
    """Keeps the rows that need logits."""

    out: Value
    x: Value


@dataclass(frozen=True)
class Sample:
    """Makes the step's draws."""

    logits: Value


Op = Embed | Angles | Linear | Attention | Select | Sample


def values_of(op: Op) -> list[Value]:
    """All that an op reads or writes."""
    return [field for field in vars(op).values() if isinstance(field, Value)]


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    logits: Value
    tensors: tuple[Tensor, ...]

    @property
    def matrices(self) -> list[Matrix]:
        """Each once, though tied embeddings use one twice."""
        used = (field for op in self.ops for field in vars(op).values() if isinstance(field, Matrix))
        return list(dict.fromkeys(used))
