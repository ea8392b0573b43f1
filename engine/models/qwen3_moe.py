"""Qwen3-MoE: Qwen3's attention, softmax routing, and no shared expert."""

from dataclasses import replace

from engine.config import JsonConfig, MoEConfig
from engine.models import qwen3
from engine.models.family import Family


def moe(config: JsonConfig, layer: int) -> tuple[MoEConfig, int] | None:
    experts = config.integer("num_local_experts" if "num_local_experts" in config else "num_experts", least=0)
    if (
        not experts
        or layer in config.items("mlp_only_layers")
        or (layer + 1) % config.integer("decoder_sparse_step", 1)
    ):
        return None
    routed = MoEConfig(
        experts, config.integer("num_experts_per_tok"), config.integer("moe_intermediate_size"), "softmax"
    )
    return routed if config.flag("norm_topk_prob") else replace(routed, norm_floor=None), 0


DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
FAMILY = Family(
    "qwen3_moe",
    ("Qwen3MoeForCausalLM",),
    qwen3.decoder,
    DEFAULTS,
    ignores=("max_window_layers", "layer_types"),  # a window covers every layer
    moe=moe,
    attention_keys=("use_qk_norm",),
)
