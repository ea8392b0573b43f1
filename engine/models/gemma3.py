"""Gemma 3's language model: a norm before and after each block, a GELU gate, and two kinds of RoPE."""

from dataclasses import replace

from engine.config import JsonConfig, LayerConfig, ModelConfig, RopeConfig
from engine.models.family import DECODER_NAMES, Family
from engine.models.layers import EMBEDDING, gated_mlp, lm_head, o_proj, qk_norms, qkv_proj
from engine.models.rope import ROPE_KEYS, read_rope
from engine.models.standard_config import (
    read_activation,
    read_attention,
    read_head_dim,
    read_model,
    read_periodic_windows,
)
from engine.program.ops import Norm, Value
from engine.program.recorder import Recorder
from engine.program.weights import TensorNames

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1_000_000,
    "rope_local_base_freq": 10_000,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
}
_NORM_OFFSET = 1  # a norm's gain is one more than its stored weight


def parse_config(config: JsonConfig) -> ModelConfig:
    scale = config.number("query_pre_attn_scalar") ** -0.5
    layers = [
        LayerConfig(replace(read_attention(config, window), scale=scale), config.integer("intermediate_size"))
        for window in read_periodic_windows(config, config.integer("sliding_window_pattern"))
    ]
    model = read_model(config, layers, _read_rope(config, "full_attention"), requires_silu=False)
    # Unlike in other families, this limit includes the RoPE scaling already.
    return replace(model, max_positions=config.integer("max_position_embeddings"))


def _read_rope(config: JsonConfig, layer_type: str) -> RopeConfig:
    """`rope_parameters` has a section for each type of layer. The older `rope_scaling` is for full attention only."""
    values = {key: config.values[key] for key in ROPE_KEYS if key in config}
    values["rope_parameters"] = config.section("rope_parameters").section(layer_type).values
    if layer_type == "sliding_attention":
        values |= {"rope_theta": config.number("rope_local_base_freq"), "rope_scaling": None}
    return read_rope(JsonConfig(values, config.source), read_head_dim(config))


def forward(net: Recorder, config: JsonConfig) -> Value:
    x = net.embed(EMBEDDING, scale=net.model.hidden_size**0.5)
    full_rope_table = net.rope_table(net.model.rope)
    window_rope_table = net.rope_table(_read_rope(config, "sliding_attention"))
    for layer in range(net.model.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        rope_table = window_rope_table if net.plan.head_attention(layer).window else full_rope_table
        x = attention(net, config, layer, prefix, x, rope_table)
        if layer == net.model.num_hidden_layers - 1:
            x = net.select_logit_rows(x)
        x = mlp(net, config, layer, prefix, x)
    return lm_head(net, x, norm=_norm(net, "model.norm"))


def attention(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value, rope_table: Value) -> Value:
    module, bias = f"{prefix}.self_attn", config.flag("attention_bias")
    qkv = qkv_proj(net, layer, module, x, norm=_norm(net, f"{prefix}.input_layernorm"), bias=bias)
    heads = net.attention(layer, qkv, rope_table, qk_norm=qk_norms(net, layer, module, _NORM_OFFSET))
    out = o_proj(net, layer, module, heads, bias=bias, residual=None)
    return net.apply_norm(out, _norm(net, f"{prefix}.post_attention_layernorm"), residual=x)


def mlp(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value) -> Value:
    norm, activation = _norm(net, f"{prefix}.pre_feedforward_layernorm"), read_activation(config, "hidden_activation")
    out = gated_mlp(net, layer, f"{prefix}.mlp", x, norm=norm, residual=None, activation=activation)
    return net.apply_norm(out, _norm(net, f"{prefix}.post_feedforward_layernorm"), residual=x)


def _norm(net: Recorder, module: str) -> Norm:
    return net.norm(module, offset=_NORM_OFFSET)


FAMILY = Family(
    model_type="gemma3_text",
    architectures=("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
    extra_keys=("query_pre_attn_scalar", "rope_local_base_freq", "sliding_window_pattern"),
    tensor_names=TensorNames(
        renames=((r"^language_model\.", ""), (r"^model\.language_model\.", "model."), *DECODER_NAMES.renames),
        unused=("vision_tower", "multi_modal_projector"),
    ),
)
