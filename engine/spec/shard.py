"""ShardPlan: each rank's query heads, KV heads, MLP columns, experts and vocabulary rows."""

from dataclasses import dataclass
from typing import Literal

from engine.spec.errors import EngineError, check_integer
from engine.spec.model import HeadAttention, ModelSpec

# MLP columns are dealt in runs of this many where there are enough, so that no quantisation group spans two ranks.
COLUMN_RUN = 64

Projection = Literal["q", "k", "v", "gate"]


@dataclass(frozen=True)
class Segment:
    """Rows `source` of one checkpoint projection, which lie from row `offset` on in a rank's fused one."""

    projection: Projection
    source: range
    offset: int


@dataclass(frozen=True)
class ShardPlan:
    """One rank's share of a model. Any rank count up to the number of query heads works, evenly or not."""

    model: ModelSpec
    ranks: int = 1
    rank: int = 0

    def __post_init__(self) -> None:
        check_integer("tensor_parallel_size", self.ranks, 1)
        heads = min(layer.attention.heads for layer in self.model.layers)
        if self.ranks > heads:
            raise EngineError(
                f"tensor_parallel_size is {self.ranks}, but each rank needs one of the model's {heads} query heads; "
                f"use 1 to {heads}"
            )
        check_integer("rank", self.rank, 0, self.ranks - 1)

    def query_heads(self, layer: int) -> range:
        return self._share(self.model.layers[layer].attention.heads)

    def kv_heads(self, layer: int) -> range:
        """Exactly the KV heads that this rank's query heads read. Neighbouring ranks may both hold one."""
        attention, queries = self.head_attention(layer), self.query_heads(layer)
        return range(attention.kv_head_of(queries[0]), attention.kv_head_of(queries[-1]) + 1)

    def kv_map(self, layer: int) -> tuple[int, ...]:
        """For each of this rank's query heads, the index among this rank's KV heads of the one it reads."""
        attention, first = self.head_attention(layer), self.kv_heads(layer).start
        return tuple(attention.kv_head_of(head) - first for head in self.query_heads(layer))

    def fused_qkv(self, layer: int) -> tuple[Segment, ...]:
        """This rank's [Q | K | V], or [Q | K | V | gate]: one layout for plain and gated attention."""
        attention = self.head_attention(layer)
        queries, shared = self.query_heads(layer), self.kv_heads(layer)
        heads: dict[Projection, range] = {"q": queries, "k": shared, "v": shared}
        if attention.gated:
            heads["gate"] = queries
        segments, offset = [], 0
        for projection, held in heads.items():
            rows = range(held.start * attention.head_dim, held.stop * attention.head_dim)
            segments.append(Segment(projection, rows, offset))
            offset += len(rows)
        return tuple(segments)

    def mlp_columns(self, layer: int) -> range:
        size = self.model.layers[layer].mlp_size
        run = COLUMN_RUN if size >= COLUMN_RUN * self.ranks else 1
        runs = self._share(-(-size // run))
        return range(runs.start * run, min(runs.stop * run, size))

    def experts(self, layer: int) -> range:
        return self._share(self.model.layers[layer].experts)

    def vocab_rows(self) -> range:
        return self._share(self.model.vocab_size)

    @property
    def adds_row_bias(self) -> bool:
        """The ranks' outputs of a row-parallel layer are summed, so only one of them adds its bias."""
        return self.rank == 0

    def head_attention(self, layer: int) -> HeadAttention:
        attention = self.model.layers[layer].attention
        if not isinstance(attention, HeadAttention):
            raise EngineError(f"layer {layer} uses MLA, which has no KV heads: every rank holds its whole latent row")
        return attention

    def _share(self, count: int) -> range:
        """Consecutive shares whose sizes differ by at most one, the larger ones first."""
        size, extra = divmod(count, self.ranks)
        start = self.rank * size + min(self.rank, extra)
        return range(start, start + size + (self.rank < extra))
