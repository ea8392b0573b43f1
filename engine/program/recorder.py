"""Records a Program while a model's `forward` runs once over symbolic values."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from engine.config import SILU, Activation, DimShard, RopeConfig, ShardPlan
from engine.program import ops
from engine.program.ops import Matrix, MatrixGroup, Norm, Program, Tensor, Value


class ExpertWeights(NamedTuple):
    """One expert's projections, as far as this rank holds them."""

    gate: Tensor
    up: Tensor
    down: Tensor
    biases: tuple[Tensor, Tensor, Tensor] | None = None  # in the same order


# Declares the tensors of an expert, given its id and this rank's columns of its MLP.
ExpertLayout = Callable[[int, DimShard], ExpertWeights]


class Recorder:
    """Each method appends ops for one tensor-parallel rank, and returns the Value that they will produce.

    A `module` is a name in the checkpoint without `.weight` or `.bias`. `row_parallel_linear` and `experts` return a
    partial sum: this rank's term of the result. It must go to `all_reduce`, or be the residual of another partial sum.
    """

    def __init__(self, plan: ShardPlan) -> None:
        self.plan = plan
        self.model = plan.model
        self._ops: list[ops.Op] = []
        self._tensors: dict[Tensor, None] = {}  # an ordered set
        self._partial_sums: set[Value] = set()
        self._saved_hidden_states = Value(self.model.hidden_size)

    # Weights

    def tensor(self, name: str, *shape: int | DimShard, **fields: Any) -> Tensor:
        """Declares a tensor that the checkpoint must have. This rank holds all of a dimension given as an int.

        `fields` are the optional fields of Tensor, such as `transposed`.
        """
        shards = tuple(DimShard.unsharded(size) if isinstance(size, int) else size for size in shape)
        tensor = Tensor(name, shards, **fields)
        self._tensors[tensor] = None
        return tensor

    def norm(
        self, module: str, width: int | None = None, eps: float | None = None, *, scale: float = 1, offset: float = 0
    ) -> Norm:
        """Declares an RMSNorm for a later op to apply. By default it has the model's hidden size and epsilon.

        The norm's gain is its stored weight times `scale`, plus `offset`.
        """
        gain = self.tensor(f"{module}.weight", width or self.model.hidden_size, scale=scale, offset=offset)
        return Norm(gain, eps or self.model.norm_eps)

    # Inputs

    def embed(self, module: str, scale: float = 1.0) -> Value:
        """Looks up the step's tokens. Each rank holds a part of the vocabulary."""
        first_token = self.plan.vocab_rows().indices.start
        embed = ops.Embed(Value(self.model.hidden_size), self._vocabulary_matrix(module), first_token, scale)
        return self.all_reduce(self._record(embed))

    def add_position_embedding(self, x: Value, module: str, num_rows: int, first_row: int = 0) -> Value:
        """Adds each position's learned embedding to x. Position 0 has the table's row `first_row`."""
        table = Matrix((self.tensor(f"{module}.weight", num_rows, x.width),), min_bits=32)
        return self._record(ops.Embed(Value(x.width), table, -first_row, 1.0, "position", residual=x))

    def add_segment_embedding(self, x: Value, module: str, num_rows: int) -> Value:
        """Adds the table's row 0 to the tokens of a sequence's first text, and row 1 to those of a second one."""
        table = Matrix((self.tensor(f"{module}.weight", num_rows, x.width),), min_bits=32)
        return self._record(ops.Embed(Value(x.width), table, 0, 1.0, "segment", residual=x))

    def with_input_embeddings(self, x: Value) -> Value:
        """Lets a batch replace some rows of x, as it does with an image's features."""
        return self._record(ops.InputEmbeddings(Value(x.width), x))

    def patch_embedding(self, module: str, patch_shape: tuple[int, ...], *, residual: Value) -> Value:
        """Applies a convolution whose stride is its size. The batch gives each patch's pixels as one row."""
        patches = self._record(ops.InputEmbeddings(Value(math.prod(patch_shape)), None))
        weight = self.tensor(f"{module}.weight", residual.width, patches.width, kernel_shape=patch_shape)
        bias = self.tensor(f"{module}.bias", residual.width)
        return self._linear(patches, Matrix((weight,)), (bias,), residual=residual)

    def rope_table(self, rope: RopeConfig) -> Value:
        """Computes the cosines and sines of the step's positions, once for all layers that use `rope`."""
        return self._record(ops.RopeTable(Value(2 * len(rope.frequencies)), rope))

    # Projections and norms

    def linear(
        self,
        x: Value,
        modules: Mapping[str, int | DimShard] | Sequence[tuple[str, int | DimShard]],
        *,
        biased: Collection[str] = (),
        norm: Norm | None = None,
        activation: Activation | None = None,
        gated: bool = False,
        transposed: bool = False,
        exact: bool = False,
    ) -> Value:
        """Applies several projections to norm(x) as one product, and concatenates their outputs.

        `modules` gives each projection's output rows. As a list of pairs, it can take several ranges of rows from one
        fused module. `biased` names the modules that have a bias. With `gated` there are two projections, gate and up,
        and the output is activation(gate) * up. With `transposed`, the checkpoint stores [inputs, outputs]. With
        `exact`, the weights stay in float32 under any dtype or quantisation.
        """
        projections = list(modules.items() if isinstance(modules, Mapping) else modules)
        weights = tuple(self._weight(name, rows, x.width, transposed) for name, rows in projections)
        biases = tuple(self.tensor(f"{name}.bias", rows) if name in biased else None for name, rows in projections)
        return self._linear(x, Matrix(weights, gated, 32 if exact else 4), biases, norm=norm, activation=activation)

    def row_parallel_linear(
        self, x: Value, module: str, columns: DimShard, *, bias: bool, residual: Value | None, transposed: bool = False
    ) -> Value:
        """Projects this rank's `columns` of an input back to the hidden size. The result is a partial sum."""
        width = self.model.hidden_size
        matrix = Matrix((self._weight(module, width, columns, transposed),))
        bias_tensor = self.tensor(f"{module}.bias", width) if bias and self.plan.adds_row_bias else None
        out = self._linear(x, matrix, (bias_tensor,), residual=self._as_partial_sum(residual))
        self._partial_sums.add(out)
        return out

    def linear_of_concatenation(self, module: str, *inputs: tuple[Value, Norm]) -> Value:
        """Projects the concatenation of several normalised inputs to the hidden size, as a sum of one product each."""
        total_width = sum(x.width for x, _ in inputs)
        total, first_column = None, 0
        for x, norm in inputs:
            columns = DimShard(range(first_column, first_column + x.width), total_width)
            matrix = Matrix((self.tensor(f"{module}.weight", self.model.hidden_size, columns),))
            total = self._linear(x, matrix, (None,), norm=norm, residual=total)
            first_column += x.width
        assert total, "there must be an input"
        return total

    def all_reduce(self, x: Value) -> Value:
        """Adds up the ranks' partial sums."""
        if self.plan.ranks == 1:
            return x
        return self._record(ops.AllReduce(Value(x.width, x.rows), x))

    def apply_norm(self, x: Value, norm: Norm, *, residual: Value | None = None) -> Value:
        """Returns residual + norm(x), for a norm that no projection follows."""
        return self._record(ops.RMSNorm(Value(x.width, x.rows), x, norm, residual))

    def layer_norm(self, x: Value, module: str) -> Value:
        """Applies a LayerNorm, with the model's epsilon."""
        gain, bias = self.tensor(f"{module}.weight", x.width), self.tensor(f"{module}.bias", x.width)
        return self._record(ops.LayerNorm(Value(x.width, x.rows), x, gain, bias, self.model.norm_eps))

    # Attention

    def attention(
        self,
        layer: int,
        qkv: Value,
        rope_table: Value | None,
        *,
        qk_norm: tuple[Norm, Norm] | None = None,
        interleaved_rope: bool = False,
        sinks: Tensor | None = None,
    ) -> Value:
        """Applies the head norms and RoPE, writes K and V to the layer's cache, and attends over that cache."""
        spec, kv_map = self.plan.head_attention(layer), self.plan.kv_map(layer)
        out = Value(len(kv_map) * spec.head_dim)
        return self._record(ops.Attention(out, qkv, rope_table, layer, spec, kv_map, qk_norm, interleaved_rope, sinks))

    def latent_attention(
        self,
        layer: int,
        queries: Value,
        compressed_kv: Value,
        rope_table: Value,
        *,
        latent_norm: Norm,
        kv_b_proj: str,
        interleaved_rope: bool,
    ) -> Value:
        """Computes MLA in its absorbed form, and returns each head's output.

        `kv_b_proj` would expand a cached latent into each head's key and value. Instead its key rows are applied to the
        queries, and its value rows to the attention output, so that the cache is never expanded.
        """
        spec = self.plan.latent_attention(layer)
        rows_per_head = spec.qk_nope_head_dim + spec.v_head_dim

        def project_each_head(x: Value, rows: range, *, transposed: bool) -> Value:
            matrices = []
            for head in self.plan.query_heads(layer):
                first = head * rows_per_head
                shard = DimShard(range(first + rows.start, first + rows.stop), spec.heads * rows_per_head)
                weight = self.tensor(f"{kv_b_proj}.weight", shard, spec.kv_lora_rank, transposed=transposed)
                matrices.append(Matrix((weight,), min_bits=8))
            return self._record(ops.HeadLinear(Value(len(matrices) * matrices[0].outputs), x, MatrixGroup(matrices)))

        absorbed = project_each_head(queries, range(spec.qk_nope_head_dim), transposed=True)
        latents = self._record(
            ops.MLAAttention(
                Value(absorbed.width),
                absorbed,
                queries,
                compressed_kv,
                rope_table,
                layer,
                spec,
                latent_norm,
                interleaved_rope,
            )
        )
        return project_each_head(latents, range(spec.qk_nope_head_dim, rows_per_head), transposed=False)

    def gated_delta_net(self, layer: int, qkvz: Value, gates: Value, module: str) -> Value:
        """Runs a recurrent layer on its projected inputs, and returns each value head's output."""
        spec, kernel = self.plan.linear_attention(layer), self.plan.linear_attention(layer).conv_kernel
        value_heads = self.plan.head_rows(layer, spec.values_per_key)
        op = ops.GatedDeltaNet(
            out=Value(len(value_heads.indices) * spec.value_dim),
            qkvz=qkvz,
            gates=gates,
            layer=layer,
            spec=spec,
            conv_weights=tuple(
                self.tensor(f"{module}.conv1d.weight", channels, kernel, kernel_shape=(1, kernel))
                for channels in self.plan.recurrent_qkv(layer)
            ),
            log_decay_rate=self.tensor(f"{module}.A_log", value_heads),
            decay_bias=self.tensor(f"{module}.dt_bias", value_heads),
            norm=self.norm(f"{module}.norm", spec.value_dim),
        )
        return self._record(op)

    # Mixture of experts

    def sigmoid_gate(self, x: Value, gate: Value) -> Value:
        """Multiplies each row of x by the sigmoid of the one number that `gate` has for it."""
        return self._record(ops.SigmoidGate(Value(x.width, x.rows), x, gate))

    def route(
        self,
        layer: int,
        x: Value,
        module: str,
        *,
        norm: Norm,
        bias: bool = False,
        correction_bias: Tensor | None = None,
    ) -> Value:
        """Chooses each token's experts. The router stays in float32, since a rounded score may pick another expert."""
        moe = self.plan.moe(layer)
        router = Matrix((self.tensor(f"{module}.weight", moe.experts, x.width),), min_bits=32)
        bias_tensor = self.tensor(f"{module}.bias", moe.experts) if bias else None
        router_logits = self._linear(x, router, (bias_tensor,), norm=norm)
        return self._record(ops.Route(Value(2 * moe.active, x.rows), router_logits, moe, correction_bias))

    def experts(
        self,
        layer: int,
        x: Value,
        routes: Value,
        layout: ExpertLayout,
        *,
        norm: Norm,
        residual: Value | None,
        activation: Activation = SILU,
    ) -> Value:
        """Adds the weighted outputs of each token's gated experts to the residual. The result is a partial sum."""
        moe, held, columns = self.plan.moe(layer), self.plan.experts(layer), self.plan.expert_columns(layer)
        experts = [layout(expert, columns) for expert in held]
        biases = [expert.biases for expert in experts if expert.biases]
        adds_down_bias = self.plan.expert_parallel or self.plan.adds_row_bias
        op = ops.Experts(
            out=Value(x.width, x.rows),
            x=x,
            routes=routes,
            moe=moe,
            first_expert=held.start,
            ups=MatrixGroup(Matrix((expert.gate, expert.up), gated=True) for expert in experts),
            downs=MatrixGroup(Matrix((expert.down,)) for expert in experts),
            norm=norm,
            residual=self._as_partial_sum(residual),
            hidden=Value(moe.active * len(columns.indices), x.rows),
            expert_outputs=Value(moe.active * x.width, x.rows),
            activation=activation,
            up_biases=tuple((gate, up) for gate, up, _ in biases),
            down_biases=tuple(down for _, _, down in biases if adds_down_bias),
        )
        self._partial_sums.add(op.out)
        return self._record(op)

    # Outputs

    def select_logit_rows(self, x: Value) -> Value:
        """Keeps only the tokens that need logits. A forward pass calls this once, after its last attention.

        The earlier the call, the less is computed for the other tokens of a prompt.
        """
        return self._record(ops.SelectLogitRows(Value(x.width, "logits"), x))

    def pool(self, x: Value, mode: Literal["first", "mean", "max"]) -> Value:
        """Reduces all rows of each sequence to one. An encoder calls this in place of `select_logit_rows`."""
        return self._record(ops.Pool(Value(x.width, "logits"), x, mode))

    def concatenate_rows(self, x: Value, count: int) -> Value:
        """Joins each `count` consecutive rows into one. A vision tower calls this in place of `select_logit_rows`."""
        return self._record(ops.Pool(Value(count * x.width, "logits"), x, "concatenate"))

    def logits(self, x: Value, module: str, *, norm: Norm | None, bias: str | None = None) -> Value:
        """Applies the head. Each rank computes its part of the vocabulary, and the first rank gathers all parts."""
        if x.rows != "logits":
            raise ValueError("a forward pass must call select_logit_rows before it computes logits")
        bias_tensor = self.tensor(bias, self.plan.vocab_rows()) if bias else None
        shard = self._linear(x, self._vocabulary_matrix(module), (bias_tensor,), norm=norm)
        if self.plan.ranks == 1:
            return shard
        widths = tuple(len(plan.vocab_rows().indices) for plan in self.plan.all_ranks())
        return self._record(ops.GatherLogits(Value(sum(widths), x.rows), shard, widths))

    def save_hidden_states(self, x: Value, norm: Norm) -> None:
        """Stores norm(x) for the MTP layer's next run, in place of what was stored before."""
        self._record(ops.RMSNorm(self._saved_hidden_states, x, norm, None))

    def load_hidden_states(self) -> Value:
        """Returns, for each token, the saved hidden state that the batch names for it."""
        return self._record(ops.LoadHiddenStates(Value(self.model.hidden_size), self._saved_hidden_states))

    def end_subprogram(self, name: str, logits: Value) -> None:
        """Ends a forward pass. A backend can then run its ops under this name, and sample from its logits."""
        self._ops.append(ops.Sample(logits, name))

    def finish(self) -> Program:
        return Program(tuple(self._ops), tuple(self._tensors))

    def _as_partial_sum(self, residual: Value | None) -> Value | None:
        """A residual that every rank has in full is added by one rank only, or the all-reduce would multiply it."""
        return residual if residual in self._partial_sums or self.plan.adds_row_bias else None

    def _weight(self, module: str, rows: int | DimShard, columns: int | DimShard, transposed: bool) -> Tensor:
        stored_shape = (columns, rows) if transposed else (rows, columns)
        return self.tensor(f"{module}.weight", *stored_shape, transposed=transposed)

    def _linear(
        self,
        x: Value,
        matrix: Matrix,
        bias: tuple[Tensor | None, ...],
        *,
        norm: Norm | None = None,
        residual: Value | None = None,
        activation: Activation | None = None,
    ) -> Value:
        return self._record(ops.Linear(Value(matrix.outputs, x.rows), x, matrix, bias, norm, residual, activation))

    def _record(self, op: ops.ComputeOp) -> Value:
        self._ops.append(op)
        return op.out

    def _vocabulary_matrix(self, module: str) -> Matrix:
        """Declares the embedding or the head, both of which lose too much accuracy at four bits."""
        table = self.tensor(f"{module}.weight", self.plan.vocab_rows(), self.model.hidden_size)
        return Matrix((table,), min_bits=6)
