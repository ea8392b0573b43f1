"""GLM-4.5: DeepSeek-V3's mixture, with KV heads of which RoPE turns half."""

from engine.config import JsonConfig
from engine.models import deepseek_v3
from engine.models.decoder import WINDOW_KEYS, Decoder
from engine.models.family import Family
from engine.models.layers import Heads


def decoder(config: JsonConfig) -> Decoder:
    return Decoder(Heads(qkv_bias=config.flag("attention_bias"), qk_norm=config.flag("use_qk_norm")), deepseek_v3.MLP)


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
FAMILY = Family(
    "glm4_moe",
    ("Glm4MoeForCausalLM",),
    decoder,
    DEFAULTS,
    WINDOW_KEYS,
    moe=deepseek_v3.moe,
    mtp=deepseek_v3.MTP,
    attention_keys=("use_qk_norm",),
)
