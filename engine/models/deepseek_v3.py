"""DeepSeek-V3 and R1: MLA, and sigmoid routing within the best groups of experts."""

from dataclasses import replace

from engine.config import JsonConfig, MoEConfig
from engine.models.decoder import Decoder, MtpNames
from engine.models.family import Family
from engine.models.layers import Latents, Mlp

MLP = Mlp(correction="gate.e_score_correction_bias")
MTP = MtpNames(*(f"model.layers.{{}}{name}" for name in (".enorm", ".hnorm", ".eh_proj", "", ".shared_head.norm")))


def decoder(config: JsonConfig) -> Decoder:
    return Decoder(Latents(bias=config.flag("attention_bias"), interleaved_rope=config.flag("rope_interleave")), MLP)


def moe(config: JsonConfig, layer: int) -> tuple[MoEConfig, int] | None:
    if layer < config.integer("first_k_dense_replace", least=0):
        return None
    routed = MoEConfig(
        experts=config.integer("n_routed_experts"),
        active=config.integer("num_experts_per_tok"),
        size=config.integer("moe_intermediate_size"),
        scoring="sigmoid",
        scale=config.number("routed_scaling_factor"),
        groups=config.integer("n_group"),
        active_groups=config.integer("topk_group"),
    )
    shared = config.integer("n_shared_experts", 0, least=0)
    return routed if config.flag("norm_topk_prob") else replace(routed, norm_floor=None), shared


DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
FAMILY = Family(
    "deepseek_v3",
    ("DeepseekV3ForCausalLM",),
    decoder,
    DEFAULTS,
    ignores=("layer_types",),  # only window_attn_skip_freq makes a window layer
    fixed={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    moe=moe,
    mtp=MTP,
    attention_keys=("rope_interleave",),
)
