"""Mixtral: Mistral's attention, and experts whose weights are the softmax of the chosen router logits."""

from engine.config import JsonConfig, LayerConfig, ModelConfig, MoEConfig
from engine.models import mistral
from engine.models.expert_layouts import separate_experts
from engine.models.family import Family
from engine.models.layers import EMBEDDING, lm_head
from engine.models.rope import read_rope
from engine.models.standard_config import read_attention, read_head_dim, read_model, read_num_layers
from engine.program.ops import Value
from engine.program.recorder import Recorder

DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def parse_config(config: JsonConfig) -> ModelConfig:
    window = config.integer("sliding_window") if "sliding_window" in config else None
    layer = LayerConfig(read_attention(config, window), mlp_size=0, moe=parse_moe(config))
    return read_model(config, [layer] * read_num_layers(config), read_rope(config, read_head_dim(config)))


def parse_moe(config: JsonConfig) -> MoEConfig:
    """A softmax over the chosen logits equals a softmax over all logits whose chosen weights are then normalised."""
    return MoEConfig(
        experts=config.integer("num_local_experts"),
        active=config.integer("num_experts_per_tok"),
        size=config.integer("intermediate_size"),
        scoring="softmax",
    )


def forward(net: Recorder, config: JsonConfig) -> Value:
    x = net.embed(EMBEDDING)
    rope_table = net.rope_table(net.model.rope)
    for layer in range(net.model.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        x = mistral.attention(net, layer, prefix, x, rope_table)
        if layer == net.model.num_hidden_layers - 1:
            x = net.select_logit_rows(x)
        x = mlp(net, layer, prefix, x)
    return lm_head(net, x, norm=net.norm("model.norm"))


def mlp(net: Recorder, layer: int, prefix: str, x: Value) -> Value:
    norm = net.norm(f"{prefix}.post_attention_layernorm")
    routes = net.route(layer, x, f"{prefix}.block_sparse_moe.gate", norm=norm)
    layout = separate_experts(net, f"{prefix}.block_sparse_moe.experts", gate="w1", up="w3", down="w2")
    return net.all_reduce(net.experts(layer, x, routes, layout, norm=norm, residual=x))


FAMILY = Family(
    model_type="mixtral",
    architectures=("MixtralForCausalLM",),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
)
