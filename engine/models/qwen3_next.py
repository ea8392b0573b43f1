"""Qwen3-Next: recurrent layers among gated attention layers, and experts beside a gated shared expert."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from engine.config import SILU, DimShard, EngineError, JsonConfig, LayerConfig, LinearAttention, ModelConfig
from engine.config.model import MAX_HEAD_DIM, MAX_HEADS
from engine.models import qwen3_moe
from engine.models.expert_layouts import separate_experts
from engine.models.family import DECODER_NAMES, Family
from engine.models.layers import EMBEDDING, gated_mlp, lm_head, o_proj, qk_norms
from engine.models.rope import read_rope
from engine.models.standard_config import (
    read_attention,
    read_head_dim,
    read_layer_types,
    read_model,
    read_num_layers,
    require_value,
)
from engine.program.ops import Norm, Value
from engine.program.recorder import ExpertLayout, Recorder

DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}
EXTRA_KEYS = ("full_attention_interval", "attn_output_gate")
_NORM_OFFSET = 1  # except in the recurrent layer's own norm, a gain is one more than the stored weight
_MAX_CONV_KERNEL = 64

Projections = list[tuple[str, DimShard]]
# Returns the rows that make up a recurrent layer's [Q | K | V | Z], and those that make up its [b | a].
RecurrentLayout = Callable[[Recorder, int, str], tuple[Projections, Projections]]
ExpertLayoutOf = Callable[[Recorder, JsonConfig, int, str], ExpertLayout]


def parse_config(config: JsonConfig) -> ModelConfig:
    require_value(config, "attn_output_gate", True)
    layers = []
    for layer, is_recurrent in enumerate(_recurrent_layers(config)):
        attention = _parse_recurrent(config) if is_recurrent else replace(read_attention(config), gated=True)
        moe = qwen3_moe.parse_moe(config, layer)
        mlp_size = config.integer("shared_expert_intermediate_size" if moe else "intermediate_size")
        layers.append(LayerConfig(attention, mlp_size, moe))
    return read_model(config, layers, read_rope(config, read_head_dim(config)))


def _recurrent_layers(config: JsonConfig) -> list[bool]:
    """Returns, for each layer, whether it is recurrent."""
    if "layer_types" in config:
        layer_types = read_layer_types(config, "layer_types", ("full_attention", "linear_attention"))
        is_recurrent = [layer_type == "linear_attention" for layer_type in layer_types]
    else:
        interval = config.integer("full_attention_interval")
        is_recurrent = [(layer + 1) % interval != 0 for layer in range(read_num_layers(config))]
    if all(is_recurrent):
        raise EngineError(f"{config.source} describes only recurrent layers; expected at least one with full attention")
    return is_recurrent


def _parse_recurrent(config: JsonConfig) -> LinearAttention:
    key_heads = config.integer("linear_num_key_heads", maximum=MAX_HEADS)
    value_heads = config.integer("linear_num_value_heads", maximum=MAX_HEADS)
    if value_heads % key_heads:
        raise EngineError(
            f"{config.name('linear_num_value_heads')} is {value_heads}; expected a multiple of {key_heads}"
        )
    return LinearAttention(
        heads=key_heads,
        values_per_key=value_heads // key_heads,
        key_dim=config.integer("linear_key_head_dim", maximum=MAX_HEAD_DIM),
        value_dim=config.integer("linear_value_head_dim", maximum=MAX_HEAD_DIM),
        conv_kernel=config.integer("linear_conv_kernel_dim", maximum=_MAX_CONV_KERNEL),
    )


def _recurrent_layout(net: Recorder, layer: int, module: str) -> tuple[Projections, Projections]:
    """Each of the two projections has all rows of one key head together."""
    spec = net.plan.linear_attention(layer)
    values_width = spec.values_per_key * spec.value_dim
    qkvz = _rows_by_head(net, layer, f"{module}.in_proj_qkvz", [spec.key_dim, spec.key_dim, values_width, values_width])
    gates = _rows_by_head(net, layer, f"{module}.in_proj_ba", [spec.values_per_key] * 2)
    return [rows for part in qkvz for rows in part], [rows for part in gates for rows in part]


def _rows_by_head(net: Recorder, layer: int, module: str, widths: Sequence[int]) -> list[Projections]:
    """Returns this rank's rows of each part, in a projection that has parts of these widths for each head in turn."""
    head_width = sum(widths)
    full_size = net.plan.head_rows(layer, head_width).full_size
    parts = []
    for index, width in enumerate(widths):
        first_rows = [head * head_width + sum(widths[:index]) for head in net.plan.query_heads(layer)]
        parts.append([(module, DimShard(range(first_row, first_row + width), full_size)) for first_row in first_rows])
    return parts


def _expert_layout(net: Recorder, config: JsonConfig, layer: int, module: str) -> ExpertLayout:
    return separate_experts(net, module)


def forward(
    net: Recorder,
    config: JsonConfig,
    recurrent_layout: RecurrentLayout = _recurrent_layout,
    expert_layout: ExpertLayoutOf = _expert_layout,
) -> Value:
    x = net.embed(EMBEDDING)
    rope_table = net.rope_table(net.model.rope)
    for layer in range(net.model.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        if isinstance(net.model.layers[layer].attention, LinearAttention):
            x = recurrent_block(net, layer, prefix, x, recurrent_layout)
        else:
            x = attention(net, config, layer, prefix, x, rope_table)
        if layer == net.model.num_hidden_layers - 1:
            x = net.select_logit_rows(x)
        x = mlp(net, config, layer, prefix, x, expert_layout)
    return lm_head(net, x, norm=_norm(net, "model.norm"))


def recurrent_block(net: Recorder, layer: int, prefix: str, x: Value, layout: RecurrentLayout) -> Value:
    """The gates stay in float32, because an error in a decay is multiplied into the state at every token."""
    module, norm = f"{prefix}.linear_attn", _norm(net, f"{prefix}.input_layernorm")
    qkvz_rows, gate_rows = layout(net, layer, module)
    qkvz, gates = net.linear(x, qkvz_rows, norm=norm), net.linear(x, gate_rows, norm=norm, exact=True)
    heads = net.gated_delta_net(layer, qkvz, gates, module)
    return o_proj(net, layer, module, heads, residual=x, name="out_proj")


def attention(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value, rope_table: Value) -> Value:
    """`q_proj` has each head's query followed by that head's output gate."""
    module, bias = f"{prefix}.self_attn", config.flag("attention_bias")
    queries, gates = _rows_by_head(net, layer, f"{module}.q_proj", [net.plan.head_attention(layer).head_dim] * 2)
    kv_rows = net.plan.fused_qkv(layer)["k"]
    projections = [*queries, (f"{module}.k_proj", kv_rows), (f"{module}.v_proj", kv_rows), *gates]
    biased = dict(projections) if bias else ()
    qkv_and_gate = net.linear(x, projections, biased=biased, norm=_norm(net, f"{prefix}.input_layernorm"))
    heads = net.attention(layer, qkv_and_gate, rope_table, qk_norm=qk_norms(net, layer, module, _NORM_OFFSET))
    return o_proj(net, layer, module, heads, bias=bias, residual=x)


def mlp(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value, layout: ExpertLayoutOf) -> Value:
    module, norm = f"{prefix}.mlp", _norm(net, f"{prefix}.post_attention_layernorm")
    if not net.model.layers[layer].moe:
        return gated_mlp(net, layer, module, x, norm=norm, residual=x)
    routes = net.route(layer, x, f"{module}.gate", norm=norm)
    routed = net.experts(layer, x, routes, layout(net, config, layer, f"{module}.experts"), norm=norm, residual=x)

    shared, columns = f"{module}.shared_expert", net.plan.mlp_columns(layer)
    gate_and_up = {f"{shared}.gate_proj": columns, f"{shared}.up_proj": columns}
    hidden = net.linear(x, gate_and_up, norm=norm, activation=SILU, gated=True)
    hidden = net.sigmoid_gate(hidden, net.linear(x, {f"{shared}_gate": 1}, norm=norm, exact=True))
    return net.all_reduce(net.row_parallel_linear(hidden, f"{shared}.down_proj", columns, bias=False, residual=routed))


def _norm(net: Recorder, module: str) -> Norm:
    return net.norm(module, offset=_NORM_OFFSET)


FAMILY = Family(
    model_type="qwen3_next",
    architectures=("Qwen3NextForCausalLM",),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
    extra_keys=EXTRA_KEYS,
    tensor_names=DECODER_NAMES._replace(unused=(r"^mtp\.",)),
)
