"""Qwen3: Qwen2's config and MLP, with an RMSNorm on each query head and each key head."""

from engine.config import (
    JsonConfig,
)
from engine.models import qwen2
from engine.models.family import Family
from engine.models.layers import EMBEDDING, lm_head, o_proj, qk_norms, qkv_proj
from engine.program.ops import Value
from engine.program.recorder import Recorder

DEFAULTS = {**qwen2.DEFAULTS, "head_dim": 128}


def forward(net: Recorder, config: JsonConfig) -> Value:
    x = net.embed(EMBEDDING)
    rope_table = net.rope_table(net.model.rope)
    for layer in range(net.model.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        x = attention(net, config, layer, prefix, x, rope_table)
        if layer == net.model.num_hidden_layers - 1:
            x = net.select_logit_rows(x)
        x = qwen2.mlp(net, layer, prefix, x)
    return lm_head(net, x, norm=net.norm("model.norm"))


def attention(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value, rope_table: Value) -> Value:
    bias = config.flag("attention_bias")
    norm = net.norm(f"{prefix}.input_layernorm")
    qkv = qkv_proj(net, layer, f"{prefix}.self_attn", x, norm=norm, bias=bias)
    heads = net.attention(layer, qkv, rope_table, qk_norm=qk_norms(net, layer, f"{prefix}.self_attn"))
    return o_proj(net, layer, f"{prefix}.self_attn", heads, bias=bias, residual=x)


FAMILY = Family(
    model_type="qwen3",
    architectures=("Qwen3ForCausalLM",),
    parse_config=qwen2.parse_config,
    forward=forward,
    defaults=DEFAULTS,
    headless_architectures=("Qwen3Model",),
    extra_keys=("use_qk_norm",),
)
