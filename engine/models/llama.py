"""Llama 2 and 3, and the models with their architecture, such as SmolLM2."""

from engine.config import (
    JsonConfig,
    LayerConfig,
    ModelConfig,
)
from engine.models.family import Family
from engine.models.layers import EMBEDDING, gated_mlp, lm_head, o_proj, qkv_proj
from engine.models.rope import read_rope
from engine.models.standard_config import (
    read_attention,
    read_head_dim,
    read_model,
    read_num_layers,
)
from engine.program.ops import Value
from engine.program.recorder import Recorder

DEFAULTS = {"max_position_embeddings": 2048}


def parse_config(config: JsonConfig) -> ModelConfig:
    layer = LayerConfig(read_attention(config), config.integer("intermediate_size"))
    return read_model(config, [layer] * read_num_layers(config), read_rope(config, read_head_dim(config)))


def forward(net: Recorder, config: JsonConfig) -> Value:
    return forward_from_embeddings(net, config, net.embed(EMBEDDING))


def forward_from_embeddings(net: Recorder, config: JsonConfig, x: Value) -> Value:
    rope_table = net.rope_table(net.model.rope)
    for layer in range(net.model.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        x = attention(net, config, layer, prefix, x, rope_table)
        if layer == net.model.num_hidden_layers - 1:
            x = net.select_logit_rows(x)
        x = mlp(net, config, layer, prefix, x)
    return lm_head(net, x, norm=net.norm("model.norm"))


def attention(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value, rope_table: Value) -> Value:
    bias = config.flag("attention_bias")
    norm = net.norm(f"{prefix}.input_layernorm")
    qkv = qkv_proj(net, layer, f"{prefix}.self_attn", x, norm=norm, bias=bias)
    heads = net.attention(layer, qkv, rope_table)
    return o_proj(net, layer, f"{prefix}.self_attn", heads, bias=bias, residual=x)


def mlp(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value) -> Value:
    norm = net.norm(f"{prefix}.post_attention_layernorm")
    return gated_mlp(net, layer, f"{prefix}.mlp", x, norm=norm, bias=config.flag("mlp_bias"), residual=x)


FAMILY = Family(
    model_type="llama",
    architectures=("LlamaForCausalLM",),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
    headless_architectures=("LlamaModel",),
)
