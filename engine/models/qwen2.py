"""Qwen2 and Qwen2.5: biases on Q, K and V, and optionally a sliding window in the later layers."""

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
    read_windows,
)
from engine.program.ops import Value
from engine.program.recorder import Recorder

DEFAULTS = {
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "max_position_embeddings": 32768,
}


def parse_config(config: JsonConfig) -> ModelConfig:
    mlp_size = config.integer("intermediate_size")
    layers = [LayerConfig(read_attention(config, window), mlp_size) for window in _windows(config)]
    return read_model(config, layers, read_rope(config, read_head_dim(config)))


def _windows(config: JsonConfig) -> list[int | None]:
    if "layer_types" in config:
        return read_windows(config)
    window = sliding_window(config)
    first_window_layer = config.integer("max_window_layers", 0, minimum=0) if window else 0
    return [window if layer >= first_window_layer else None for layer in range(read_num_layers(config))]


def sliding_window(config: JsonConfig) -> int | None:
    """Qwen's configs name a window even when `use_sliding_window` switches it off."""
    if "sliding_window" in config and config.flag("use_sliding_window", True):
        return config.integer("sliding_window")
    return None


def forward(net: Recorder, config: JsonConfig) -> Value:
    x = net.embed(EMBEDDING)
    rope_table = net.rope_table(net.model.rope)
    for layer in range(net.model.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        x = attention(net, layer, prefix, x, rope_table)
        if layer == net.model.num_hidden_layers - 1:
            x = net.select_logit_rows(x)
        x = mlp(net, layer, prefix, x)
    return lm_head(net, x, norm=net.norm("model.norm"))


def attention(net: Recorder, layer: int, prefix: str, x: Value, rope_table: Value) -> Value:
    norm = net.norm(f"{prefix}.input_layernorm")
    qkv = qkv_proj(net, layer, f"{prefix}.self_attn", x, norm=norm, bias=True)
    heads = net.attention(layer, qkv, rope_table)
    return o_proj(net, layer, f"{prefix}.self_attn", heads, residual=x)


def mlp(net: Recorder, layer: int, prefix: str, x: Value) -> Value:
    norm = net.norm(f"{prefix}.post_attention_layernorm")
    return gated_mlp(net, layer, f"{prefix}.mlp", x, norm=norm, residual=x)


FAMILY = Family(
    model_type="qwen2",
    architectures=("Qwen2ForCausalLM",),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
    headless_architectures=("Qwen2Model",),
)
