"""Building blocks for a `forward`, with the tensor names that transformers uses. They take care of tensor parallelism.

`prefix` is the name of a module in the checkpoint, such as "model.layers.0.self_attn". A `norm` is applied to the
input, and a `residual` is added to the output, within the same op as the matrix product.
"""

from engine.config import SILU, Activation, DimShard
from engine.config.shard import fuse_shards
from engine.models.expert_layouts import separate_experts
from engine.program.ops import Norm, Value
from engine.program.recorder import Recorder

EMBEDDING = "model.embed_tokens"


def qkv_proj(net: Recorder, layer: int, prefix: str, x: Value, *, norm: Norm, bias: bool = False) -> Value:
    """Returns [Q | K | V] for this rank's heads, or [Q | K | V | gate] if the layer's attention is gated."""
    projections = {f"{prefix}.{name}_proj": rows for name, rows in net.plan.fused_qkv(layer).items()}
    biased = [f"{prefix}.{name}_proj" for name in "qkv"] if bias else []
    return net.linear(x, projections, biased=biased, norm=norm)


def fused_qkv_rows(net: Recorder, layer: int) -> list[DimShard]:
    """Returns this rank's rows of Q, K and V in a checkpoint that stores the three as one projection."""
    return fuse_shards(net.plan.fused_qkv(layer).values())


def qk_norms(net: Recorder, layer: int, prefix: str, offset: float = 0) -> tuple[Norm, Norm]:
    """Returns the RMSNorms of each query head and of each key head."""
    head_dim = net.plan.head_attention(layer).head_dim
    return net.norm(f"{prefix}.q_norm", head_dim, offset=offset), net.norm(f"{prefix}.k_norm", head_dim, offset=offset)


def o_proj(
    net: Recorder,
    layer: int,
    prefix: str,
    heads: Value,
    *,
    residual: Value | None,
    bias: bool = False,
    name: str = "o_proj",
) -> Value:
    """Projects the attention output of all ranks' heads back to the hidden size."""
    value_dim = heads.width // len(net.plan.query_heads(layer))
    columns = net.plan.head_rows(layer, value_dim)
    return net.all_reduce(net.row_parallel_linear(heads, f"{prefix}.{name}", columns, bias=bias, residual=residual))


def gated_mlp(
    net: Recorder,
    layer: int,
    prefix: str,
    x: Value,
    *,
    norm: Norm,
    residual: Value | None,
    bias: bool = False,
    activation: Activation = SILU,
) -> Value:
    """Returns residual + down_proj(activation(gate_proj(norm(x))) * up_proj(norm(x))). By default that is SwiGLU."""
    columns = net.plan.mlp_columns(layer)
    gate_and_up = {f"{prefix}.gate_proj": columns, f"{prefix}.up_proj": columns}
    hidden = net.linear(
        x, gate_and_up, biased=gate_and_up if bias else (), norm=norm, activation=activation, gated=True
    )
    return net.all_reduce(net.row_parallel_linear(hidden, f"{prefix}.down_proj", columns, bias=bias, residual=residual))


def moe_mlp(
    net: Recorder,
    layer: int,
    prefix: str,
    x: Value,
    routes: Value,
    *,
    norm: Norm,
    residual: Value | None,
    shared_bias: bool = False,
) -> Value:
    """Returns residual + the weighted outputs of each token's routed experts + the shared experts' output, if any."""
    routed = net.experts(layer, x, routes, separate_experts(net, f"{prefix}.experts"), norm=norm, residual=residual)
    if not net.model.layers[layer].mlp_size:
        return net.all_reduce(routed)
    # Each rank adds its part of the routed experts to its part of the shared ones, so one all-reduce serves both.
    return gated_mlp(net, layer, f"{prefix}.shared_experts", x, norm=norm, residual=routed, bias=shared_bias)


def lm_head(net: Recorder, x: Value, *, norm: Norm, bias: bool = False) -> Value:
    """Returns the logits. With tied embeddings, the embedding matrix is the head.

    A pooling model has no head, and returns the hidden state of the last token instead.
    """
    if net.model.pooling:
        return net.apply_norm(x, norm)
    module = EMBEDDING if net.model.tied_embeddings else "lm_head"
    return net.logits(x, module, norm=norm, bias="lm_head.bias" if bias else None)
