"""The fused ops that every backend runs, and the Program that lists them.

An op reads and writes Values, which are symbolic activations whose number of rows is known only when a step runs. It
names its weights with Tensor, Matrix and Norm, which describe parts of the checkpoint and hold no data.
"""

from dataclasses import dataclass
from typing import Literal

from engine.config import (
    SILU,
    Activation,
    DimShard,
    HeadAttention,
    LatentAttention,
    LinearAttention,
    MoEConfig,
    RopeConfig,
)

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
    """This rank's shard of a tensor that the checkpoint must have."""

    name: str
    shards: tuple[DimShard, ...]  # one for each dimension, in the checkpoint's order
    transposed: bool = False
    # If the checkpoint stacks several such tensors under one name, as it may a layer's experts, this picks one of them.
    stack: DimShard | None = None
    # A vector is read as stored * scale + offset. A matrix is never rescaled, because it would be rounded again.
    scale: float = 1.0
    offset: float = 0.0
    kernel_shape: tuple[int, ...] = ()  # in a convolution's weight, the stored dimensions that make up the last one

    @property
    def stored_shards(self) -> tuple[DimShard, ...]:
        """This rank's part of each dimension of the tensor in the checkpoint."""
        return (self.stack, *self.shards) if self.stack else self.shards

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor in the checkpoint."""
        return tuple(shard.full_size for shard in self.stored_shards)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of this rank's shard, after any transposition."""
        shape = tuple(len(shard.indices) for shard in self.shards)
        return shape[::-1] if self.transposed else shape


@dataclass(frozen=True)
class Matrix:
    """A fused weight matrix: checkpoint matrices that are stacked by rows, such as Q, K and V."""

    parts: tuple[Tensor, ...]
    gated: bool = False  # the parts are a gate and an up projection, which the op's activation combines
    min_bits: Literal[4, 6, 8, 32] = 4  # no dtype or quantization may store a weight in fewer bits

    @property
    def columns(self) -> int:
        return self.parts[0].shape[1]

    @property
    def outputs(self) -> int:
        rows = sum(part.shape[0] for part in self.parts)
        return rows // 2 if self.gated else rows

    @property
    def size(self) -> int:
        """The number of weights."""
        return sum(part.shape[0] for part in self.parts) * self.columns


class MatrixGroup(tuple[Matrix, ...]):
    """The matrices of a grouped GEMM, such as a layer's experts. They have one shape and one packed format."""


@dataclass(frozen=True)
class Norm:
    """The parameters of an RMSNorm. `gain` is the weight that multiplies each column."""

    gain: Tensor
    eps: float


@dataclass(frozen=True)
class Embed:
    """Looks up each token in this rank's rows of the embedding. A token that another rank holds gives zeros."""

    out: Value
    table: Matrix
    first_token: int  # the token of the table's first row
    scale: float
    index: Literal["token", "position", "segment"] = "token"  # which of a token's numbers is looked up
    residual: Value | None = None


@dataclass(frozen=True)
class InputEmbeddings:
    """Copies x, with `Batch.input_embeddings` in place of some rows. Without x, the batch must give every row."""

    out: Value
    x: Value | None


@dataclass(frozen=True)
class RopeTable:
    """Computes a row for each token with the RoPE cosines of its position, followed by the sines."""

    out: Value
    rope: RopeConfig


@dataclass(frozen=True)
class Linear:
    """out = residual + activation(matrix @ norm(x) + bias). A gated matrix must have an activation."""

    out: Value
    x: Value
    matrix: Matrix
    bias: tuple[Tensor | None, ...]  # for each of the matrix's parts
    norm: Norm | None
    residual: Value | None
    activation: Activation | None = None
    # If this is set, each token's LoRA adapter adds to the product. It is workspace for what the adapter adds.
    lora_update: Value | None = None


@dataclass(frozen=True)
class HeadLinear:
    """Multiplies each head's slice of x by that head's matrix. A narrower matrix takes the start of the slice."""

    out: Value
    x: Value
    heads: MatrixGroup


@dataclass(frozen=True)
class RMSNorm:
    """out = residual + norm(x). If `out` holds the saved hidden states, this fills its first rows."""

    out: Value
    x: Value
    norm: Norm
    residual: Value | None


@dataclass(frozen=True)
class LayerNorm:
    """out = (x - mean(x)) / sqrt(variance(x) + eps) * gain + bias."""

    out: Value
    x: Value
    gain: Tensor
    bias: Tensor
    eps: float


@dataclass(frozen=True)
class Attention:
    """Applies RoPE to Q and K of [Q | K | V], writes K and V to the layer's cache, and attends over it.

    Gated attention takes [Q | K | V | gate], and multiplies its output by the gate's sigmoid.
    """

    out: Value
    qkv: Value
    rope_table: Value | None  # None in a layer without RoPE
    layer: int
    spec: HeadAttention
    kv_map: tuple[int, ...]  # the KV head that each query head reads; see ShardPlan.kv_map
    qk_norm: tuple[Norm, Norm] | None  # of each query head and each key head, before RoPE
    interleaved: bool  # RoPE pairs neighbouring dimensions, not the two halves
    sinks: Tensor | None = None  # for each query head, a score that takes part in the softmax but has no value

    @property
    def kv_heads(self) -> int:
        """The number of KV heads on this rank."""
        return self.kv_map[-1] + 1


@dataclass(frozen=True)
class MLAAttention:
    """Computes MLA in its absorbed form: caches each token's [norm(latent) | RoPE(key)], and attends over the cache.

    A head's query is its slice of `absorbed`, followed by the last qk_rope_head_dim values of its slice of `queries`
    with RoPE applied. Its output is a weighted sum of latents.
    """

    out: Value
    absorbed: Value  # the non-RoPE part of each query, projected into the latent space
    queries: Value
    compressed_kv: Value  # [latent | key]
    rope_table: Value
    layer: int
    spec: LatentAttention
    norm: Norm
    interleaved: bool

    @property
    def heads(self) -> int:
        return self.out.width // self.spec.kv_lora_rank


@dataclass(frozen=True)
class GatedDeltaNet:
    """Advances a recurrent layer's state by each token in turn.

    Queries, keys and values first pass a causal convolution and SiLU, and queries and keys are then scaled to unit
    length. With its state S, which is [key_dim, value_dim], each value head computes

        S = S * exp(-exp(log_decay_rate) * softplus(a + decay_bias))
        S = S + outer(k, sigmoid(b) * (v - k @ S))
        out = norm(q @ S / sqrt(key_dim)) * silu(z)
    """

    out: Value
    qkvz: Value  # [Q | K | V | Z]
    gates: Value  # [b | a], each with one number for each value head
    layer: int
    spec: LinearAttention
    conv_weights: tuple[Tensor, ...]  # [channels, conv_kernel] for Q, for K and for V
    log_decay_rate: Tensor
    decay_bias: Tensor
    norm: Norm

    @property
    def heads(self) -> int:
        """The number of key heads on this rank."""
        return self.out.width // (self.spec.values_per_key * self.spec.value_dim)


@dataclass(frozen=True)
class SigmoidGate:
    """Multiplies each row of x by the sigmoid of that row's one number in `gate`."""

    out: Value
    x: Value
    gate: Value


@dataclass(frozen=True)
class Route:
    """Selects each token's top-k experts from the router's logits. A row of `out` is [expert ids | weights]."""

    out: Value
    x: Value
    moe: MoEConfig
    bias: Tensor | None  # added to the scores for the selection, but not for the weights


@dataclass(frozen=True)
class Experts:
    """out = residual + the weighted sum of down(up(norm(x))), over a token's experts that are on this rank."""

    out: Value
    x: Value
    routes: Value  # the output of Route
    moe: MoEConfig
    first_expert: int  # the id of this rank's first expert
    ups: MatrixGroup
    downs: MatrixGroup
    norm: Norm
    residual: Value | None
    hidden: Value  # workspace for the output of each selected expert's gate and up projection
    expert_outputs: Value  # workspace for the output of each selected expert's down projection
    activation: Activation = SILU
    up_biases: tuple[tuple[Tensor, Tensor], ...] = ()  # of each expert's gate and up projection, if they have biases
    down_biases: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class SelectLogitRows:
    """Keeps the rows that need logits."""

    out: Value
    x: Value


@dataclass(frozen=True)
class Pool:
    """Divides each chunk's rows into as many equal runs as the chunk has `logit_rows`, and reduces each to one row."""

    out: Value
    x: Value
    mode: Literal["first", "mean", "max", "concatenate"]


@dataclass(frozen=True)
class LoadHiddenStates:
    """Copies the rows of x that `Batch.hidden_state_rows` names. An earlier run of any subprogram wrote x."""

    out: Value
    x: Value


@dataclass(frozen=True)
class AllReduce:
    """Gives every rank the sum of all ranks' x."""

    out: Value
    x: Value


@dataclass(frozen=True)
class GatherLogits:
    """Concatenates the ranks' shards of the logits on the first rank."""

    out: Value
    x: Value
    widths: tuple[int, ...]  # of each rank's shard


@dataclass(frozen=True)
class Sample:
    """Answers the batch's sample requests, and ends the subprogram with this name.

    In a pooling model or a vision tower, the "logits" are the output vectors, and a batch has no sample requests.
    """

    logits: Value
    subprogram: str


ComputeOp = (
    Embed
    | InputEmbeddings
    | RopeTable
    | Linear
    | HeadLinear
    | RMSNorm
    | LayerNorm
    | Attention
    | MLAAttention
    | GatedDeltaNet
    | SigmoidGate
    | Route
    | Experts
    | SelectLogitRows
    | Pool
    | LoadHiddenStates
    | AllReduce
    | GatherLogits
)
Op = ComputeOp | Sample


def values_of(op: Op) -> list[Value]:
    """Returns the values that an op reads or writes."""
    return [field for field in vars(op).values() if isinstance(field, Value)]


def matrix_groups_of(op: Op) -> list[MatrixGroup]:
    """Returns an op's matrices. A single matrix becomes a group of one, and an empty group is left out."""
    groups = []
    for field in vars(op).values():
        if isinstance(field, Matrix):
            groups.append(MatrixGroup([field]))
        elif isinstance(field, MatrixGroup) and field:
            groups.append(field)
    return groups


@dataclass(frozen=True)
class Program:
    """The ops of one rank. They form named subprograms that share weights and buffers, and each ends in a Sample."""

    ops: tuple[Op, ...]
    tensors: tuple[Tensor, ...]

    @property
    def subprograms(self) -> dict[str, range]:
        """The positions in `ops` of each subprogram."""
        ranges = {}
        start = 0
        for position, op in enumerate(self.ops):
            if isinstance(op, Sample):
                ranges[op.subprogram] = range(start, position + 1)
                start = position + 1
        return ranges

    @property
    def matrix_groups(self) -> list[MatrixGroup]:
        """All matrix groups, in the order of their first use. Tied embeddings are listed once."""
        groups = (group for op in self.ops for group in matrix_groups_of(op))
        return list(dict.fromkeys(groups))
