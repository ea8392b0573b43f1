"""ERNIE 4.5 MoE: the dense model's attention, softmax routing with a correction bias, and shared experts."""

from engine.config import (
    JsonConfig,
    LayerConfig,
    ModelConfig,
    MoEConfig,
)
from engine.models import ernie4_5
from engine.models.family import Family, MtpSupport
from engine.models.layers import EMBEDDING, lm_head, moe_mlp
from engine.models.rope import read_rope
from engine.models.standard_config import (
    read_attention,
    read_head_dim,
    read_model,
    read_num_layers,
)
from engine.program.ops import Value
from engine.program.recorder import Recorder

DEFAULTS = {**ernie4_5.DEFAULTS, "head_dim": None, "num_key_value_heads": 4, "moe_intermediate_size": 1536}


def parse_config(config: JsonConfig) -> ModelConfig:
    layers = [
        _parse_moe_layer(config) if _has_experts(config, layer) else _parse_dense_layer(config)
        for layer in range(read_num_layers(config))
    ]
    return read_model(config, layers, read_rope(config, read_head_dim(config)))


def _has_experts(config: JsonConfig, layer: int) -> bool:
    first = config.integer("moe_layer_start_index", 1, minimum=0)
    last = config.integer("moe_layer_end_index", -1, minimum=-1)
    is_in_range = layer >= first and (last == -1 or layer <= last)
    return is_in_range and (layer + 1) % config.integer("moe_layer_interval", 1) == 0


def _parse_dense_layer(config: JsonConfig) -> LayerConfig:
    return LayerConfig(read_attention(config), config.integer("intermediate_size"))


def _parse_moe_layer(config: JsonConfig) -> LayerConfig:
    moe = MoEConfig(
        experts=config.integer("moe_num_experts", 64),
        active=config.integer("moe_k", 6),
        size=config.integer("moe_intermediate_size"),
        scoring="softmax",
        norm_floor=config.number("moe_norm_min", 1e-12),
    )
    num_shared_experts = config.integer("moe_num_shared_experts", 2, minimum=0)
    return LayerConfig(read_attention(config), num_shared_experts * moe.size, moe)


def forward(net: Recorder, config: JsonConfig) -> Value:
    x = net.embed(EMBEDDING)
    rope_table = net.rope_table(net.model.rope)
    for layer in range(net.model.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        x = ernie4_5.attention(net, config, layer, prefix, x, rope_table)
        if layer == net.model.num_hidden_layers - 1 and not net.model.has_mtp:
            x = net.select_logit_rows(x)
        x = mlp(net, config, layer, prefix, x)
    final_norm = net.norm("model.norm")
    if net.model.has_mtp:  # the MTP layer needs the hidden state of every token
        net.save_hidden_states(x, final_norm)
        x = net.select_logit_rows(x)
    return lm_head(net, x, norm=final_norm, bias=config.flag("use_bias"))


def mlp(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value) -> Value:
    moe = net.model.layers[layer].moe
    if not moe:
        return ernie4_5.mlp(net, config, layer, prefix, x)
    norm = net.norm(f"{prefix}.post_attention_layernorm")
    correction_bias = net.tensor(f"{prefix}.mlp.moe_statics.e_score_correction_bias", 1, moe.experts)
    routes = net.route(layer, x, f"{prefix}.mlp.gate", norm=norm, correction_bias=correction_bias)
    return moe_mlp(net, layer, f"{prefix}.mlp", x, routes, norm=norm, shared_bias=config.flag("use_bias"), residual=x)


def mtp_forward(net: Recorder, config: JsonConfig) -> Value:
    """Predicts token i + 2 from hidden state i and token i + 1, with the model's own embedding, final norm and head."""
    layer, prefix = net.model.num_hidden_layers, "model.mtp_block.0"
    x = net.linear_of_concatenation(
        "model.mtp_linear_proj.0",
        (net.embed(EMBEDDING), net.norm("model.mtp_emb_norm.0")),
        (net.load_hidden_states(), net.norm("model.mtp_hidden_norm.0")),
    )
    x = ernie4_5.attention(net, config, layer, prefix, x, net.rope_table(net.model.rope))
    x = ernie4_5.mlp(net, config, layer, prefix, net.select_logit_rows(x))
    final_norm = net.norm("model.norm")
    net.save_hidden_states(x, final_norm)  # for the next draft token
    return lm_head(net, x, norm=final_norm, bias=config.flag("use_bias"))


FAMILY = Family(
    model_type="ernie4_5_moe",
    architectures=("Ernie4_5_MoeForCausalLM",),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
    mtp=MtpSupport(_parse_dense_layer, mtp_forward, tensor_prefix="model.mtp_"),
)
