"""ERNIE 4.5 MoE: softmax routing with a correction bias, and shared experts."""

from dataclasses import replace

from engine.config import JsonConfig, MoEConfig
from engine.models import ernie4_5
from engine.models.decoder import WINDOW_KEYS, Decoder, MtpNames
from engine.models.family import Family


def decoder(config: JsonConfig) -> Decoder:
    dense = ernie4_5.decoder(config)
    mlp = replace(dense.mlp, correction="moe_statics.e_score_correction_bias", correction_shape=lambda n: (1, n))
    return replace(dense, mlp=mlp, head_bias=config.flag("use_bias"))


def moe(config: JsonConfig, layer: int) -> tuple[MoEConfig, int] | None:
    first = config.integer("moe_layer_start_index", 1, least=0)
    last = config.integer("moe_layer_end_index", -1, least=-1)
    is_mtp = layer == config.integer("num_hidden_layers")
    if is_mtp or layer < first or layer > last >= 0 or (layer + 1) % config.integer("moe_layer_interval", 1):
        return None
    sizes = config.integer("moe_num_experts", 64), config.integer("moe_k", 6), config.integer("moe_intermediate_size")
    routed = MoEConfig(*sizes, "softmax", norm_floor=config.number("moe_norm_min", 1e-12))
    return routed, config.integer("moe_num_shared_experts", 2, least=0)


MTP = MtpNames(
    "model.mtp_emb_norm.0", "model.mtp_hidden_norm.0", "model.mtp_linear_proj.0", "model.mtp_block.0", "model.norm"
)
DEFAULTS = {**ernie4_5.DEFAULTS, "head_dim": None, "num_key_value_heads": 4, "moe_intermediate_size": 1536}
FAMILY = Family("ernie4_5_moe", ("Ernie4_5_MoeForCausalLM",), decoder, DEFAULTS, WINDOW_KEYS, moe=moe, mtp=MTP)
