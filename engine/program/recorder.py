"""Records a Program while a family's `forward` runs once over symbolic values."""

from collections.abc import Collection, Mapping

from engine.config import DimShard, ShardPlan
from engine.program import ops
from engine.program.ops import Bank, Matrix, Norm, Program, Tensor, Value


class Recorder:
    """Weights are named as the checkpoint's modules are, without `.weight` or `.bias`.

    What is recorded is one rank's share. `partial` and `experts` give that rank's term of a sum, which `sum` ends.
    """

    def __init__(self, plan: ShardPlan) -> None:
        self.plan = plan
        self.model = plan.model
        self._ops: list[ops.Op] = []
        self._tensors: dict[Tensor, None] = {}
        self._kept = Value(self.model.hidden_size)

    def tensor(self, name: str, *shape: int | DimShard, transposed: bool = False) -> Tensor:
        tensor = Tensor(
            name, tuple(DimShard.all_of(size) if isinstance(size, int) else size for size in shape), transposed
        )
        self._tensors[tensor] = None
        return tensor

    def norm(self, module: str, width: int, eps: float | None = None) -> Norm:
        return Norm(self.tensor(f"{module}.weight", width), eps or self.model.norm_eps)

    def head_norms(self, layer: int, query: str, key: str) -> tuple[Norm, Norm]:
        width = self.plan.head_attention(layer).head_dim
        return self.norm(query, width), self.norm(key, width)

    def embed(self, module: str, scale: float = 1.0) -> Value:
        out, first = Value(self.model.hidden_size), self.plan.vocab_rows().held.start
        return self.sum(self._record(ops.Embed(out, self._vocabulary(module), first, scale)))

    def rope_table(self) -> Value:
        return self._record(ops.RopeTable(Value(2 * len(self.model.rope.frequencies)), self.model.rope))

    def linear(
        self,
        x: Value,
        modules: Mapping[str, int | DimShard],
        *,
        biased: Collection[str] = (),
        gated: bool = False,
        norm: Norm | None = None,
    ) -> Value:
        """`modules` gives each projection's rows; their outputs lie side by side."""
        matrix = Matrix(tuple(self.tensor(f"{name}.weight", rows, x.width) for name, rows in modules.items()), gated)
        biases = tuple(self.tensor(f"{name}.bias", rows) if name in biased else None for name, rows in modules.items())
        return self._linear(x, matrix, biases, norm=norm)

    def partial(self, x: Value, module: str, columns: DimShard, *, bias: bool, residual: Value | None) -> Value:
        """A projection back to the hidden size, of which x is this rank's `columns`."""
        width = self.model.hidden_size
        matrix = Matrix((self.tensor(f"{module}.weight", width, columns),))
        added = self.tensor(f"{module}.bias", width) if bias and self.plan.adds_row_bias else None
        return self._linear(x, matrix, (added,), residual=residual)

    def once(self, x: Value | None) -> Value | None:
        """A value that all ranks have, as a term of their sum."""
        return x if self.plan.adds_row_bias else None

    def sum(self, x: Value) -> Value:
        return x if self.plan.ranks == 1 else self._record(ops.AllReduce(Value(x.width, x.rows), x))

    def normalise(self, x: Value, norm: Norm, *, residual: Value | None = None) -> Value:
        return self._record(ops.Normalise(Value(x.width, x.rows), x, norm, residual))

    def attention(
        self, layer: int, qkv: Value, rope_table: Value | None, *, qk_norm: tuple[Norm, Norm] | None, interleaved: bool
    ) -> Value:
        spec, kv_map = self.plan.head_attention(layer), self.plan.kv_map(layer)
        out = Value(len(kv_map) * spec.head_dim)
        return self._record(ops.Attention(out, qkv, rope_table, layer, spec, kv_map, qk_norm, interleaved))

    def latent_attention(
        self, layer: int, queries: Value, row: Value, rope_table: Value, *, norm: Norm, expand: str, interleaved: bool
    ) -> Value:
        """`expand` would turn a latent into each head's key and value. It is applied to queries and outputs instead."""
        spec = self.plan.latent_attention(layer)
        width, height = spec.kv_lora_rank, spec.qk_nope_head_dim + spec.v_head_dim

        def each_head(x: Value, start: int, stop: int, *, transposed: bool) -> Value:
            rows = (range(head * height + start, head * height + stop) for head in self.plan.query_heads(layer))
            cuts = (DimShard(held, spec.heads * height) for held in rows)
            parts = (self.tensor(f"{expand}.weight", cut, width, transposed=transposed) for cut in cuts)
            bank = Bank(Matrix((part,), least_bits=8) for part in parts)
            return self._record(ops.HeadLinear(Value(len(bank) * bank[0].outputs), x, bank))

        absorbed = each_head(queries, 0, spec.qk_nope_head_dim, transposed=True)
        out, scale = Value(absorbed.width), spec.qk_head_dim**-0.5 * self.model.rope.latent_gain
        self._record(ops.Latent(out, absorbed, queries, row, rope_table, layer, spec, norm, scale, interleaved))
        return each_head(out, spec.qk_nope_head_dim, height, transposed=False)

    def route(self, layer: int, x: Value, module: str, *, norm: Norm, bias: Tensor | None) -> Value:
        """A router stays in float32: a rounded score would pick another expert."""
        moe = self.plan.moe(layer)
        router = Matrix((self.tensor(f"{module}.weight", moe.experts, x.width),), least_bits=32)
        scores = self._linear(x, router, (None,), norm=norm)
        return self._record(ops.Route(Value(2 * moe.active, x.rows), scores, moe, bias))

    def experts(self, layer: int, x: Value, routes: Value, module: str, *, norm: Norm, residual: Value | None) -> Value:
        moe, held, columns = self.plan.moe(layer), self.plan.experts(layer), self.plan.expert_columns(layer)

        def up(expert: int) -> Matrix:
            names = (f"{module}.{expert}.{half}_proj.weight" for half in ("gate", "up"))
            return Matrix(tuple(self.tensor(name, columns, x.width) for name in names), gated=True)

        ups = Bank(map(up, held))
        downs = Bank(Matrix((self.tensor(f"{module}.{expert}.down_proj.weight", x.width, columns),)) for expert in held)
        hidden, parts = (Value(moe.active * width, x.rows) for width in (len(columns.held), x.width))
        out = Value(x.width, x.rows)
        return self._record(ops.Experts(out, x, routes, moe, held.start, ups, downs, norm, residual, hidden, parts))

    def select(self, x: Value) -> Value:
        """The rows that need logits. After the last attention, nothing reads the others."""
        return self._record(ops.Select(Value(x.width, "logits"), x))

    def logits(self, x: Value, module: str, *, norm: Norm, bias: str | None = None) -> Value:
        added = self.tensor(bias, self.plan.vocab_rows()) if bias else None
        own = self._linear(x, self._vocabulary(module), (added,), norm=norm)
        if self.plan.ranks == 1:
            return own
        widths = tuple(len(plan.vocab_rows().held) for plan in self.plan.everyone())
        return self._record(ops.Gather(Value(sum(widths), x.rows), own, widths))

    def sample(self, logits: Value) -> None:
        """Ends a part of the program."""
        self._ops.append(ops.Sample(logits))

    def keep(self, x: Value, norm: Norm) -> None:
        """Leaves norm(x) for a later `recall`, in place of what was kept before."""
        self._record(ops.Normalise(self._kept, x, norm, None))

    def recall(self) -> Value:
        return self._record(ops.Recall(Value(self._kept.width), self._kept))

    def blend(self, module: str, *inputs: tuple[Value, Norm]) -> Value:
        """A projection of normalised inputs that lie side by side, as a sum of its columns' products with each."""
        total, first, width = None, 0, sum(x.width for x, _ in inputs)
        for x, norm in inputs:
            columns = DimShard(range(first, first := first + x.width), width)
            matrix = Matrix((self.tensor(f"{module}.weight", self.model.hidden_size, columns),))
            total = self._linear(x, matrix, (None,), norm=norm, residual=total)
        assert total
        return total

    def finish(self) -> Program:
        return Program(tuple(self._ops), tuple(self._tensors))

    def _linear(
        self,
        x: Value,
        matrix: Matrix,
        bias: tuple[Tensor | None, ...],
        *,
        norm: Norm | None = None,
        residual: Value | None = None,
    ) -> Value:
        return self._record(ops.Linear(Value(matrix.outputs, x.rows), x, matrix, bias, norm, residual))

    def _record(self, op: ops.Compute) -> Value:
        self._ops.append(op)
        return op.out

    def _vocabulary(self, module: str) -> Matrix:
        """Four bits here cost too much accuracy."""
        table = self.tensor(f"{module}.weight", self.plan.vocab_rows(), self.model.hidden_size)
        return Matrix((table,), least_bits=6)
