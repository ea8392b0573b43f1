"""ShardPlan: each rank's query heads, KV heads, MLP columns, experts and vocabulary rows."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from engine.config.errors import EngineError, check_integer
from engine.config.model import HeadAttention, LatentAttention, ModelConfig
from engine.config.moe import MoEConfig

# MLP columns are dealt in runs of this many where there are enough, so that no quantisation group spans two ranks.
COLUMN_RUN = 64

Projection = Literal["q", "k", "v", "gate"]


class DimShard(NamedTuple):
    """What a rank holds of one of a tensor's dimensions."""

    indices: range
    full_size: int

    @classmethod
    def unsharded(cls, size: int) -> "DimShard":
        return cls(range(size), size)

    def scaled_by(self, width: int) -> "DimShard":
        """From heads to their dimensions."""
        return DimShard(range(self.indices.start * width, self.indices.stop * width), self.full_size * width)


@dataclass(frozen=True)
class ShardPlan:
    """One rank's share of a model. Any rank count up to the number of query heads works, evenly or not."""

    model: ModelConfig
    ranks: int = 1
    rank: int = 0
    expert_parallel: bool = False  # a rank holds some experts whole, and not some columns of each

    def __post_init__(self) -> None:
        check_integer("tensor_parallel_size", self.ranks, 1)
        moe_configs = [layer.moe for layer in self.model.layers if layer.moe]
        if self.expert_parallel and not moe_configs:
            raise EngineError("enable_expert_parallel places experts, and this model has none; leave it out")
        dealt = [(layer.attention.heads, "query heads") for layer in self.model.layers]
        dealt += [(layer.mlp_size, "MLP columns") for layer in self.model.layers if layer.mlp_size]
        dealt += [(moe.size, "columns of an expert") for moe in moe_configs if not self.expert_parallel]
        most, what = min([*dealt, (self.model.vocab_size, "tokens")])
        if self.ranks > most:
            raise EngineError(
                f"tensor_parallel_size is {self.ranks}, but each rank needs one of the model's {most} {what}; "
                f"use 1 to {most}"
            )
        check_integer("rank", self.rank, 0, self.ranks - 1)

    def all_ranks(self) -> list["ShardPlan"]:
        return [replace(self, rank=rank) for rank in range(self.ranks)]

    def query_heads(self, layer: int) -> range:
        return self._share(self.model.layers[layer].attention.heads)

    def head_rows(self, layer: int, width: int) -> DimShard:
        """Of a projection that gives each query head `width` values."""
        return DimShard(self.query_heads(layer), self.model.layers[layer].attention.heads).scaled_by(width)

    def kv_heads(self, layer: int) -> range:
        """Exactly the KV heads that this rank's query heads read. Neighbouring ranks may both hold one."""
        attention, queries = self.head_attention(layer), self.query_heads(layer)
        return range(attention.kv_head_of(queries[0]), attention.kv_head_of(queries[-1]) + 1)

    def kv_map(self, layer: int) -> tuple[int, ...]:
        """For each of this rank's query heads, the index among this rank's KV heads of the one it reads."""
        attention, first = self.head_attention(layer), self.kv_heads(layer).start
        return tuple(attention.kv_head_of(head) - first for head in self.query_heads(layer))

    def fused_qkv(self, layer: int) -> dict[Projection, DimShard]:
        """The rows of this rank's [Q | K | V], or [Q | K | V | gate]: one layout for plain and gated attention."""
        attention = self.head_attention(layer)
        queries, shared = (
            DimShard(self.query_heads(layer), attention.heads),
            DimShard(self.kv_heads(layer), attention.kv_heads),
        )
        heads: dict[Projection, DimShard] = {"q": queries, "k": shared, "v": shared}
        if attention.gated:
            heads["gate"] = queries
        return {projection: cut.scaled_by(attention.head_dim) for projection, cut in heads.items()}

    def mlp_columns(self, layer: int) -> DimShard:
        return self._columns(self.model.layers[layer].mlp_size)

    def experts(self, layer: int) -> range:
        """Those of which this rank holds `expert_columns`. With more ranks than experts, that may be none."""
        count = self.moe(layer).experts
        return self._share(count) if self.expert_parallel else range(count)

    def expert_columns(self, layer: int) -> DimShard:
        size = self.moe(layer).size
        return DimShard.unsharded(size) if self.expert_parallel else self._columns(size)

    def vocab_rows(self) -> DimShard:
        return DimShard(self._share(self.model.vocab_size), self.model.vocab_size)

    @property
    def adds_row_bias(self) -> bool:
        """The ranks' outputs of a row-parallel layer are summed, so only one of them adds its bias and residual."""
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

    def moe(self, layer: int) -> MoEConfig:
        moe = self.model.layers[layer].moe
        if moe is None:
            raise EngineError(f"layer {layer} has no experts")
        return moe

    def _columns(self, size: int) -> DimShard:
        run = COLUMN_RUN if size >= COLUMN_RUN * self.ranks else 1
        runs = self._share(-(-size // run))
        return DimShard(range(runs.start * run, min(runs.stop * run, size)), size)

    def _share(self, count: int) -> range:
        """Consecutive shares whose sizes differ by at most one, the larger ones first."""
        size, extra = divmod(count, self.ranks)
        start = self.rank * size + min(self.rank, extra)
        return range(start, start + size + (self.rank < extra))
