"""AFMoE (Trinity): gated attention, RoPE in sliding-window layers only, and a norm before and after each block."""

from dataclasses import replace

from engine.config import (
    JsonConfig,
    LayerConfig,
    ModelConfig,
    MoEConfig,
)
from engine.models.family import Family
from engine.models.layers import EMBEDDING, gated_mlp, lm_head, moe_mlp, o_proj, qk_norms, qkv_proj
from engine.models.rope import read_rope
from engine.models.standard_config import (
    read_attention,
    read_head_dim,
    read_model,
    read_periodic_windows,
    require_value,
)
from engine.program.ops import Value
from engine.program.recorder import Recorder

DEFAULTS = {"head_dim": 128, "max_position_embeddings": 16384, "rms_norm_eps": 1e-5, "sliding_window": 1024}


def parse_config(config: JsonConfig) -> ModelConfig:
    require_value(config, "score_func", "sigmoid")
    require_value(config, "route_norm", True)
    windows = read_periodic_windows(config, config.integer("global_attn_every_n_layers", 4))
    layers = [_parse_layer(config, layer, window) for layer, window in enumerate(windows)]
    return read_model(config, layers, read_rope(config, read_head_dim(config)))


def _parse_layer(config: JsonConfig, layer: int, window: int | None) -> LayerConfig:
    gated_attention = replace(read_attention(config, window), gated=True)
    if layer < config.integer("num_dense_layers", 1, minimum=0):
        return LayerConfig(gated_attention, config.integer("intermediate_size"))
    moe = MoEConfig(
        experts=config.integer("num_experts", 64),
        active=config.integer("num_experts_per_tok", 6),
        size=config.integer("moe_intermediate_size", 1408),
        scoring="sigmoid",
        scale=config.number("route_scale", 1.0),
    )
    return LayerConfig(gated_attention, config.integer("num_shared_experts", 2, minimum=0) * moe.size, moe)


def forward(net: Recorder, config: JsonConfig) -> Value:
    x = net.embed(EMBEDDING, scale=net.model.hidden_size**0.5 if config.flag("mup_enabled") else 1.0)
    rope_table = net.rope_table(net.model.rope)
    for layer in range(net.model.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        x = attention(net, config, layer, prefix, x, rope_table)
        if layer == net.model.num_hidden_layers - 1:
            x = net.select_logit_rows(x)
        x = mlp(net, layer, prefix, x)
    return lm_head(net, x, norm=net.norm("model.norm"))


def attention(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value, rope_table: Value) -> Value:
    module, bias = f"{prefix}.self_attn", config.flag("attention_bias")
    has_rope = net.model.layers[layer].attention.window is not None
    qkv_and_gate = qkv_proj(net, layer, module, x, norm=net.norm(f"{prefix}.input_layernorm"), bias=bias)
    heads = net.attention(layer, qkv_and_gate, rope_table if has_rope else None, qk_norm=qk_norms(net, layer, module))
    out = o_proj(net, layer, module, heads, bias=bias, residual=None)
    return net.apply_norm(out, net.norm(f"{prefix}.post_attention_layernorm"), residual=x)


def mlp(net: Recorder, layer: int, prefix: str, x: Value) -> Value:
    norm = net.norm(f"{prefix}.pre_mlp_layernorm")
    moe = net.model.layers[layer].moe
    if moe:
        correction_bias = net.tensor(f"{prefix}.mlp.expert_bias", moe.experts)
        routes = net.route(layer, x, f"{prefix}.mlp.router.gate", norm=norm, correction_bias=correction_bias)
        out = moe_mlp(net, layer, f"{prefix}.mlp", x, routes, norm=norm, residual=None)
    else:
        out = gated_mlp(net, layer, f"{prefix}.mlp", x, norm=norm, residual=None)
    return net.apply_norm(out, net.norm(f"{prefix}.post_mlp_layernorm"), residual=x)


FAMILY = Family(
    model_type="afmoe",
    architectures=("AfmoeForCausalLM",),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
    extra_keys=("use_qk_norm", "global_attn_every_n_layers"),
)
