"""Building blocks of an encoder: bidirectional attention and a plain MLP, with a bias on every projection."""

from collections.abc import Sequence

from engine.config import Activation, HeadAttention, JsonConfig, LayerConfig
from engine.models.layers import o_proj
from engine.models.standard_config import read_even_head_dim, read_num_heads, read_num_layers
from engine.program.ops import Value
from engine.program.recorder import Recorder


def read_encoder_layers(config: JsonConfig) -> tuple[LayerConfig, ...]:
    heads, head_dim = read_num_heads(config), read_even_head_dim(config, "hidden_size", "num_attention_heads")
    attention = HeadAttention(heads, heads, head_dim, scale=head_dim**-0.5, causal=False)
    return (LayerConfig(attention, config.integer("intermediate_size")),) * read_num_layers(config)


def encoder_attention(
    net: Recorder, layer: int, prefix: str, x: Value, *, qkv_names: Sequence[str], output_name: str, residual: Value
) -> Value:
    shards = net.plan.fused_qkv(layer).values()
    projections = {f"{prefix}.{name}": rows for name, rows in zip(qkv_names, shards, strict=True)}
    heads = net.attention(layer, net.linear(x, projections, biased=projections), rope_table=None)
    return o_proj(net, layer, prefix, heads, bias=True, residual=residual, name=output_name)


def plain_mlp(
    net: Recorder, layer: int, x: Value, *, up: str, down: str, activation: Activation, residual: Value
) -> Value:
    """Returns residual + down(activation(up(x)))."""
    columns = net.plan.mlp_columns(layer)
    hidden = net.linear(x, {up: columns}, biased=[up], activation=activation)
    return net.all_reduce(net.row_parallel_linear(hidden, down, columns, bias=True, residual=residual))
