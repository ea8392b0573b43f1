"""The ops that every backend runs. The number of tokens is left open."""

from dataclasses import dataclass
from typing import Literal

from engine.config import DimShard, HeadAttention, LatentAttention, MoEConfig, RopeConfig

# The names of the subprograms.
MAIN_PROGRAM = "main"
MTP_PROGRAM = "mtp"


@dataclass(frozen=True, eq=False)
class Value:
    """A float32 matrix with a row for each token of the step, or for each token that needs logits."""

    width: int
    rows: Literal["tokens", "logits"] = "tokens"


@dataclass(frozen=True)
class Tensor:
    """What a rank holds of a tensor that the checkpoint must have."""

    name: str
    shards: tuple[DimShard, ...]  # one for each of its dimensions, as stored
    transposed: bool = False

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(cut.full_size for cut in self.shards)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(cut.indices) for cut in self.shards)[:: -1 if self.transposed else 1]


@dataclass(frozen=True)
class Matrix:
    """Checkpoint matrices, one above the other, that are multiplied as one."""

    parts: tuple[Tensor, ...]
    gated: bool = False  # a gate and an up projection, which give silu(gate) * up
    least_bits: Literal[4, 6, 8, 32] = 4  # no dtype or quantization takes it below this

    @property
    def columns(self) -> int:
        return self.parts[0].shape[1]

    @property
    def outputs(self) -> int:
        return sum(part.shape[0] for part in self.parts) // (2 if self.gated else 1)

    @property
    def size(self) -> int:
        return sum(part.shape[0] for part in self.parts) * self.columns


class Bank(tuple[Matrix, ...]):
    """Matrices of one shape that are multiplied in one go, and so are kept in one format."""


@dataclass(frozen=True)
class Norm:
    """RMSNorm."""

    gain: Tensor
    eps: float


@dataclass(frozen=True)
class Embed:
    """The table's rows start at token `first`. A token outside them gives zeros."""

    out: Value
    table: Matrix
    first: int
    scale: float


@dataclass(frozen=True)
class RopeTable:
    """Each token's RoPE cosines, then its sines."""

    out: Value
    rope: RopeConfig


# The names of the subprograms.
MAIN_PROGRAM = "main"
MTP_PROGRAM = "mtp"


@dataclass(frozen=True)
class Linear:
    """out = residual + (matrix @ norm(x) + bias), with the matrix's gate applied before the residual."""

    out: Value
    x: Value
    matrix: Matrix
    bias: tuple[Tensor | None, ...]  # for each of the matrix's parts
    norm: Norm | None
    residual: Value | None


@dataclass(frozen=True)
class HeadLinear:
    """Each head's own matrix times the first columns of that head's equal share of x."""

    out: Value
    x: Value
    heads: Bank


@dataclass(frozen=True)
class Normalise:
    """out = residual + norm(x). `out` may be a value that outlasts the step, of which this fills the first rows."""

    out: Value
    x: Value
    norm: Norm
    residual: Value | None


@dataclass(frozen=True)
class Attention:
    """Turns [Q | K | V] to each token's position, writes K and V to the layer's cache, and attends over it.

    Gated attention takes [Q | K | V | gate], and multiplies its output by the gate's sigmoid.
    """

    out: Value
    qkv: Value
    rope_table: Value | None  # None in a layer without RoPE
    layer: int
    spec: HeadAttention
    kv_map: tuple[int, ...]  # ShardPlan.kv_map
    qk_norm: tuple[Norm, Norm] | None  # of each query head and each key head, before RoPE
    interleaved: bool  # RoPE pairs neighbouring dimensions, not the two halves

    @property
    def kv_heads(self) -> int:
        """That this rank holds."""
        return self.kv_map[-1] + 1


@dataclass(frozen=True)
class Latent:
    """MLA in its absorbed form. Caches each token's [norm(latent) | RoPE(key)], and attends over those rows.

    A head's query is [absorbed | RoPE(the end of its part of `queries`)]. Its output is a mix of latents.
    """

    out: Value
    absorbed: Value
    queries: Value
    row: Value  # [latent | key]
    rope_table: Value
    layer: int
    spec: LatentAttention
    norm: Norm
    interleaved: bool

    @property
    def heads(self) -> int:
        return self.out.width // self.spec.kv_lora_rank


@dataclass(frozen=True)
class Route:
    """From a router's logits to each token's experts: their numbers, and then their weights."""

    out: Value
    x: Value
    moe: MoEConfig
    bias: Tensor | None  # corrects the scores for the choice alone


@dataclass(frozen=True)
class Experts:
    """out = residual + the weighted sum of down(up(norm(x))), over those of a token's experts that are held here."""

    out: Value
    x: Value
    routes: Value
    moe: MoEConfig
    first: int  # the number of the first expert that is held
    ups: Bank
    downs: Bank
    norm: Norm
    residual: Value | None
    hidden: Value  # working space for each of a token's experts: its up projection's output,
    parts: Value  # and its down projection's


@dataclass(frozen=True)
class Select:
    """Keeps the rows that need logits."""

    out: Value
    x: Value


@dataclass(frozen=True)
class Recall:
    """For each token, the row of x that the caller names. An earlier run of either part of the program wrote x."""

    out: Value
    x: Value


@dataclass(frozen=True)
class AllReduce:
    """Gives every rank the sum of all ranks' x."""

    out: Value
    x: Value


@dataclass(frozen=True)
class Gather:
    """Gives the first rank all ranks' logits side by side."""

    out: Value
    x: Value
    widths: tuple[int, ...]


@dataclass(frozen=True)
class Sample:
    """Answers the batch's sample requests, and ends the subprogram with this name."""

    logits: Value
    subprogram: str


Compute = (
    Embed
    | RopeTable
    | Linear
    | HeadLinear
    | Normalise
    | Attention
    | Latent
    | Route
    | Experts
    | Select
    | Recall
    | AllReduce
    | Gather
)
Op = Compute | Sample


def values_of(op: Op) -> list[Value]:
    """All that an op reads or writes."""
    return [field for field in vars(op).values() if isinstance(field, Value)]


def banks_of(op: Op) -> list[Bank]:
    """An op's matrices. A lone one is a bank of one."""
    fields = (Bank([field]) if isinstance(field, Matrix) else field for field in vars(op).values())
    return [field for field in fields if isinstance(field, Bank) and field]


@dataclass(frozen=True)
class Program:
    """The ops of one rank. They form named subprograms that share weights and buffers, and each ends in a Sample."""

    ops: tuple[Op, ...]
    tensors: tuple[Tensor, ...]

    @property
    def subprograms(self) -> dict[str, range]:
        """The positions in `ops` of each subprogram."""
        ranges, start = {}, 0
        for position, op in enumerate(self.ops):
            if isinstance(op, Sample):
                ranges[op.subprogram] = range(start, position + 1)
                start = position + 1
        return ranges

    @property
    def banks(self) -> list[Bank]:
        """Each once, though tied embeddings use one twice."""
        return list(dict.fromkeys(bank for op in self.ops for bank in banks_of(op)))
