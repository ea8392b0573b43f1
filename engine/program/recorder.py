"""Records a Program while a family's `forward` runs once over symbolic values."""

from collections.abc import Mapping

from engine.program.ops import (
    Angles,
    Attention,
    Embed,
    Linear,
    Matrix,
    Norm,
    Op,
    Program,
    Sample,
    Select,
    Tensor,
    Value,
)
from engine.spec import ShardPlan


class Recorder:
    """Weights are named as the checkpoint's modules are, without `.weight` or `.bias`."""

    def __init__(self, plan: ShardPlan) -> None:
        self.plan = plan
        self.model = plan.model
        self._ops: list[Op] = []
        self._tensors: dict[str, Tensor] = {}

    def norm(self, module: str, width: int) -> Norm:
        return Norm(self._tensor(f"{module}.weight", width), self.model.norm_eps)

    def head_norms(self, layer: int, query: str, key: str) -> tuple[Norm, Norm]:
        width = self.plan.head_attention(layer).head_dim
        return self.norm(query, width), self.norm(key, width)

    def embed(self, module: str) -> Value:
        return self._record(Embed(Value(self.model.hidden_size), self._vocabulary(module)))

    def angles(self) -> Value:
        return self._record(Angles(Value(2 * len(self.model.rope.frequencies)), self.model.rope))

    def linear(
        self,
        x: Value,
        modules: Mapping[str, int],
        *,
        bias: bool = False,
        gated: bool = False,
        norm: Norm | None = None,
        residual: Value | None = None,
    ) -> Value:
        """`modules` gives each projection's output width; their outputs lie side by side."""
        matrix = Matrix(tuple(self._tensor(f"{name}.weight", rows, x.width) for name, rows in modules.items()), gated)
        biases = tuple(self._tensor(f"{name}.bias", rows) for name, rows in modules.items() if bias)
        return self._record(Linear(Value(matrix.outputs, x.rows), x, matrix, biases, norm, residual))

    def attention(
        self, layer: int, qkv: Value, angles: Value, *, qk_norm: tuple[Norm, Norm] | None, interleaved: bool
    ) -> Value:
        spec, kv_map = self.plan.head_attention(layer), self.plan.kv_map(layer)
        out = Value(len(kv_map) * spec.head_dim)
        return self._record(Attention(out, qkv, angles, layer, spec, kv_map, qk_norm, interleaved))

    def select(self, x: Value) -> Value:
        """The rows that need logits. After the last attention, nothing reads the others."""
        return self._record(Select(Value(x.width, "logits"), x))

    def logits(self, x: Value, module: str, *, norm: Norm) -> Value:
        return self._record(Linear(Value(self.model.vocab_size, x.rows), x, self._vocabulary(module), (), norm, None))

    def finish(self, logits: Value) -> Program:
        return Program((*self._ops, Sample(logits)), logits, tuple(self._tensors.values()))

    def _record(self, op: Embed | Angles | Linear | Attention | Select) -> Value:
        self._ops.append(op)
        return op.out

    def _tensor(self, name: str, *shape: int) -> Tensor:
        return self._tensors.setdefault(name, Tensor(name, shape))

    def _vocabulary(self, module: str) -> Matrix:
        table = self._tensor(f"{module}.weight", self.model.vocab_size, self.model.hidden_size)
        return Matrix((table,), vocabulary=True)
