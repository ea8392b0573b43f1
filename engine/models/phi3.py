"""Phi-3 and Phi-4: Llama's architecture, with Q, K and V in one tensor, and the gate and up projections in another."""

from engine.config import SILU, JsonConfig, LayerConfig, ModelConfig
from engine.config.shard import fuse_shards
from engine.models.family import Family
from engine.models.layers import EMBEDDING, fused_qkv_rows, lm_head, o_proj
from engine.models.rope import read_rope
from engine.models.standard_config import read_attention, read_head_dim, read_model, read_num_layers
from engine.program.ops import Value
from engine.program.recorder import Recorder

DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_OLD_NAMES_OF_LONGROPE = ("su", "yarn")


def parse_config(config: JsonConfig) -> ModelConfig:
    window = config.integer("sliding_window") if "sliding_window" in config else None
    if window and window >= config.integer("max_position_embeddings"):
        window = None
    layer = LayerConfig(read_attention(config, window), config.integer("intermediate_size"))
    scaling = config.section("rope_scaling").values
    if scaling.get("type") in _OLD_NAMES_OF_LONGROPE:
        config = JsonConfig({**config.values, "rope_scaling": {**scaling, "rope_type": "longrope"}}, config.source)
    return read_model(config, [layer] * read_num_layers(config), read_rope(config, read_head_dim(config)))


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
    projections = [(f"{prefix}.self_attn.qkv_proj", rows) for rows in fused_qkv_rows(net, layer)]
    qkv = net.linear(x, projections, norm=net.norm(f"{prefix}.input_layernorm"))
    heads = net.attention(layer, qkv, rope_table)
    return o_proj(net, layer, f"{prefix}.self_attn", heads, residual=x)


def mlp(net: Recorder, layer: int, prefix: str, x: Value) -> Value:
    columns = net.plan.mlp_columns(layer)
    gate_and_up = [(f"{prefix}.mlp.gate_up_proj", rows) for rows in fuse_shards([columns, columns])]
    hidden = net.linear(
        x, gate_and_up, norm=net.norm(f"{prefix}.post_attention_layernorm"), activation=SILU, gated=True
    )
    return net.all_reduce(net.row_parallel_linear(hidden, f"{prefix}.mlp.down_proj", columns, bias=False, residual=x))


FAMILY = Family(
    model_type="phi3",
    architectures=("Phi3ForCausalLM",),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
    # Phi-4-mini's config has these two, which transformers does not read.
    extra_keys=("full_attn_mod", "interpolate_factor"),
)
