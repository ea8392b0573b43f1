"""Decides which query heads, KV heads, MLP columns, experts and vocabulary rows each rank holds."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NamedTuple

from engine.config.errors import EngineError, check_integer
from engine.config.model import HeadAttention, LatentAttention, LinearAttention, ModelConfig
from engine.config.moe import MoEConfig

# An MLP that is wide enough is split at multiples of this many columns, so that no quantisation group spans two ranks.
COLUMN_ALIGNMENT = 64

Projection = Literal["q", "k", "v", "gate"]


class DimShard(NamedTuple):
    """The part of one dimension of a tensor that a rank holds."""

    indices: range
    full_size: int  # the size of the dimension in the unsharded tensor

    @classmethod
    def unsharded(cls, size: int) -> "DimShard":
        return cls(range(size), size)

    def scaled_by(self, width: int) -> "DimShard":
        """Converts a shard of heads into a shard of rows, where each head has `width` rows."""
        return DimShard(range(self.indices.start * width, self.indices.stop * width), self.full_size * width)

    def within(self, first: int, full_size: int, step: int = 1) -> "DimShard":
        """Returns where this shard lies in a fused tensor, whose row `first + i * step` is row i of this dimension."""
        return DimShard(range(first + self.indices.start * step, first + self.indices.stop * step, step), full_size)


def fuse_shards(shards: Collection[DimShard]) -> list[DimShard]:
    """Returns where each shard lies in a tensor that has the shards' whole dimensions one after the other."""
    *first_rows, full_size = accumulate((shard.full_size for shard in shards), initial=0)
    return [shard.within(first_row, full_size) for shard, first_row in zip(shards, first_rows, strict=True)]


@dataclass(frozen=True)
class ShardPlan:
    """One rank's shard of a model. The number of ranks need not divide the number of heads, but cannot exceed it."""

    model: ModelConfig
    ranks: int = 1  # tensor_parallel_size
    rank: int = 0
    expert_parallel: bool = False  # each rank holds some whole experts, instead of some columns of every expert

    def __post_init__(self) -> None:
        check_integer("tensor_parallel_size", self.ranks, 1)
        if self.expert_parallel and not any(layer.moe for layer in self.model.layers):
            raise EngineError("enable_expert_parallel distributes experts, but this model has none; leave it out")
        max_ranks, dimension = min(self._sharded_dimensions())
        if self.ranks > max_ranks:
            raise EngineError(
                f"tensor_parallel_size is {self.ranks}, but each rank needs one of the model's {max_ranks} "
                f"{dimension}; use 1 to {max_ranks}"
            )
        check_integer("rank", self.rank, 0, self.ranks - 1)

    def all_ranks(self) -> list["ShardPlan"]:
        """Returns the plan of every rank, this one included."""
        return [replace(self, rank=rank) for rank in range(self.ranks)]

    def query_heads(self, layer: int) -> range:
        return self._partition(self.model.layers[layer].attention.heads)

    def head_rows(self, layer: int, width: int) -> DimShard:
        """Returns this rank's rows of a projection that has `width` outputs for each query head."""
        return DimShard(self.query_heads(layer), self.model.layers[layer].attention.heads).scaled_by(width)

    def kv_heads(self, layer: int) -> range:
        """Returns the KV heads that this rank's query heads read. Neighbouring ranks may hold the same KV head."""
        attention = self.head_attention(layer)
        query_heads = self.query_heads(layer)
        return range(attention.kv_head_of(query_heads[0]), attention.kv_head_of(query_heads[-1]) + 1)

    def kv_map(self, layer: int) -> tuple[int, ...]:
        """Returns the KV head that each of this rank's query heads reads, as an index into this rank's KV heads."""
        attention = self.head_attention(layer)
        first_kv_head = self.kv_heads(layer).start
        return tuple(attention.kv_head_of(head) - first_kv_head for head in self.query_heads(layer))

    def fused_qkv(self, layer: int) -> dict[Projection, DimShard]:
        """Returns this rank's rows of each part of the fused [Q | K | V], or [Q | K | V | gate] if it is gated."""
        attention = self.head_attention(layer)
        query_heads = DimShard(self.query_heads(layer), attention.heads)
        kv_heads = DimShard(self.kv_heads(layer), attention.kv_heads)
        heads: dict[Projection, DimShard] = {"q": query_heads, "k": kv_heads, "v": kv_heads}
        if attention.gated:
            heads["gate"] = query_heads
        return {projection: shard.scaled_by(attention.head_dim) for projection, shard in heads.items()}

    def recurrent_qkv(self, layer: int) -> list[DimShard]:
        """Returns this rank's rows of Q, of K and of V in the fused [Q | K | V] of a recurrent layer."""
        spec = self.linear_attention(layer)
        keys, values = self.head_rows(layer, spec.key_dim), self.head_rows(layer, spec.values_per_key * spec.value_dim)
        return fuse_shards([keys, keys, values])

    def mlp_columns(self, layer: int) -> DimShard:
        return self._partition_columns(self.model.layers[layer].mlp_size)

    def experts(self, layer: int) -> range:
        """Returns the experts of which this rank holds `expert_columns`. With few experts, a rank may hold none."""
        count = self.moe(layer).experts
        return self._partition(count) if self.expert_parallel else range(count)

    def expert_columns(self, layer: int) -> DimShard:
        size = self.moe(layer).size
        return DimShard.unsharded(size) if self.expert_parallel else self._partition_columns(size)

    def vocab_rows(self) -> DimShard:
        return DimShard(self._partition(self.model.vocab_size), self.model.vocab_size)

    @property
    def adds_row_bias(self) -> bool:
        """Whether this rank adds a row-parallel layer's bias and residual. The outputs are summed, so one does."""
        return self.rank == 0

    def head_attention(self, layer: int) -> HeadAttention:
        attention = self.model.layers[layer].attention
        if not isinstance(attention, HeadAttention):
            raise EngineError(f"layer {layer} uses MLA, which has no KV heads: every rank holds its whole latent row")
        return attention

    def latent_attention(self, layer: int) -> LatentAttention:
        attention = self.model.layers[layer].attention
        if not isinstance(attention, LatentAttention):
            raise EngineError(f"layer {layer} should use MLA, but the config has no kv_lora_rank")
        return attention

    def linear_attention(self, layer: int) -> LinearAttention:
        attention = self.model.layers[layer].attention
        assert isinstance(attention, LinearAttention), f"layer {layer} is not recurrent"
        return attention

    def moe(self, layer: int) -> MoEConfig:
        moe = self.model.layers[layer].moe
        if moe is None:
            raise EngineError(f"layer {layer} has no experts")
        return moe

    def _sharded_dimensions(self) -> list[tuple[int, str]]:
        """Returns the size and the description of each dimension of which every rank needs at least one index."""
        dimensions = [(self.model.vocab_size, "tokens")]
        for layer in self.model.layers:
            dimensions.append((layer.attention.heads, "query heads"))
            if layer.mlp_size:
                dimensions.append((layer.mlp_size, "MLP columns"))
            if layer.moe and not self.expert_parallel:
                dimensions.append((layer.moe.size, "columns of an expert"))
        return dimensions

    def _partition_columns(self, size: int) -> DimShard:
        alignment = COLUMN_ALIGNMENT if size >= COLUMN_ALIGNMENT * self.ranks else 1
        blocks = self._partition(math.ceil(size / alignment))
        return DimShard(range(blocks.start * alignment, min(blocks.stop * alignment, size)), size)

    def _partition(self, count: int) -> range:
        """Returns this rank's part of `range(count)`. If there is a remainder, the first ranks take one more each."""
        size, remainder = divmod(count, self.ranks)
        start = self.rank * size + min(self.rank, remainder)
        if self.rank < remainder:
            size += 1
        return range(start, start + size)
