"""Qwen3-MoE: Qwen3's attention, and experts with softmax routing. It has no shared expert."""

from dataclasses import replace

from engine.config import (
    JsonConfig,
    LayerConfig,
    ModelConfig,
    MoEConfig,
)
from engine.models import qwen2, qwen3
from engine.models.family import Family
from engine.models.layers import EMBEDDING, gated_mlp, lm_head, moe_mlp
from engine.models.rope import read_rope
from engine.models.standard_config import (
    read_attention,
    read_head_dim,
    read_model,
    read_num_layers,
)
from engine.program.ops import Value
from engine.program.recorder import Recorder

DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def parse_config(config: JsonConfig) -> ModelConfig:
    layers = [_parse_layer(config, layer) for layer in range(read_num_layers(config))]
    return read_model(config, layers, read_rope(config, read_head_dim(config)))


def _parse_layer(config: JsonConfig, layer: int) -> LayerConfig:
    attention = read_attention(config, qwen2.sliding_window(config))  # a window covers every layer
    moe = parse_moe(config, layer)
    return LayerConfig(attention, 0 if moe else config.integer("intermediate_size"), moe)


def parse_moe(config: JsonConfig, layer: int) -> MoEConfig | None:
    """Returns None if the layer has a dense MLP."""
    num_experts = config.integer("num_local_experts" if "num_local_experts" in config else "num_experts", minimum=0)
    is_sparse_step = (layer + 1) % config.integer("decoder_sparse_step", 1) == 0
    if not num_experts or not is_sparse_step or layer in config.items("mlp_only_layers"):
        return None
    moe = MoEConfig(
        experts=num_experts,
        active=config.integer("num_experts_per_tok"),
        size=config.integer("moe_intermediate_size"),
        scoring="softmax",
    )
    return moe if config.flag("norm_topk_prob") else replace(moe, norm_floor=None)


def forward(net: Recorder, config: JsonConfig) -> Value:
    x = net.embed(EMBEDDING)
    rope_table = net.rope_table(net.model.rope)
    for layer in range(net.model.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        x = qwen3.attention(net, config, layer, prefix, x, rope_table)
        if layer == net.model.num_hidden_layers - 1:
            x = net.select_logit_rows(x)
        x = mlp(net, layer, prefix, x)
    return lm_head(net, x, norm=net.norm("model.norm"))


def mlp(net: Recorder, layer: int, prefix: str, x: Value) -> Value:
    norm = net.norm(f"{prefix}.post_attention_layernorm")
    if not net.model.layers[layer].moe:
        return gated_mlp(net, layer, f"{prefix}.mlp", x, norm=norm, residual=x)
    routes = net.route(layer, x, f"{prefix}.mlp.gate", norm=norm)
    return moe_mlp(net, layer, f"{prefix}.mlp", x, routes, norm=norm, residual=x)


FAMILY = Family(
    model_type="qwen3_moe",
    architectures=("Qwen3MoeForCausalLM",),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
    extra_keys=("use_qk_norm",),
)
