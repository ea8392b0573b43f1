"""GLM-4.5: grouped-query attention with RoPE on half of each head, and DeepSeek-V3's mixture of experts."""

from engine.config import (
    JsonConfig,
    LayerConfig,
    ModelConfig,
)
from engine.models import deepseek_v3
from engine.models.family import Family, MtpSupport
from engine.models.layers import EMBEDDING, lm_head, o_proj, qk_norms, qkv_proj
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
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}


def parse_config(config: JsonConfig) -> ModelConfig:
    layers = [
        deepseek_v3.parse_layer(config, layer, read_attention(config)) for layer in range(read_num_layers(config))
    ]
    return read_model(config, layers, read_rope(config, read_head_dim(config)))


def _parse_mtp_layer(config: JsonConfig) -> LayerConfig:
    return deepseek_v3.parse_layer(config, read_num_layers(config), read_attention(config))


def forward(net: Recorder, config: JsonConfig) -> Value:
    x = net.embed(EMBEDDING)
    rope_table = net.rope_table(net.model.rope)
    for layer in range(net.model.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        x = attention(net, config, layer, prefix, x, rope_table)
        if layer == net.model.num_hidden_layers - 1 and not net.model.has_mtp:
            x = net.select_logit_rows(x)
        x = deepseek_v3.mlp(net, layer, prefix, x)
    final_norm = net.norm("model.norm")
    if net.model.has_mtp:  # the MTP layer needs the hidden state of every token
        net.save_hidden_states(x, final_norm)
        x = net.select_logit_rows(x)
    return lm_head(net, x, norm=final_norm)


def attention(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value, rope_table: Value) -> Value:
    norm = net.norm(f"{prefix}.input_layernorm")
    qkv = qkv_proj(net, layer, f"{prefix}.self_attn", x, norm=norm, bias=config.flag("attention_bias"))
    qk_norm = qk_norms(net, layer, f"{prefix}.self_attn") if config.flag("use_qk_norm") else None
    heads = net.attention(layer, qkv, rope_table, qk_norm=qk_norm)
    return o_proj(net, layer, f"{prefix}.self_attn", heads, residual=x)


def mtp_forward(net: Recorder, config: JsonConfig) -> Value:
    """Predicts token i + 2 from hidden state i and token i + 1, with the model's own embedding and head."""
    layer = net.model.num_hidden_layers
    prefix = f"model.layers.{layer}"
    x = net.linear_of_concatenation(
        f"{prefix}.eh_proj",
        (net.embed(EMBEDDING), net.norm(f"{prefix}.enorm")),
        (net.load_hidden_states(), net.norm(f"{prefix}.hnorm")),
    )
    x = attention(net, config, layer, prefix, x, net.rope_table(net.model.rope))
    x = deepseek_v3.mlp(net, layer, prefix, net.select_logit_rows(x))
    final_norm = net.norm(f"{prefix}.shared_head.norm")
    net.save_hidden_states(x, final_norm)  # for the next draft token
    return lm_head(net, x, norm=final_norm)


FAMILY = Family(
    model_type="glm4_moe",
    architectures=("Glm4MoeForCausalLM",),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
    extra_keys=("use_qk_norm",),
    mtp=MtpSupport(_parse_mtp_layer, mtp_forward, tensor_prefix="model.layers.{layer}."),
)
