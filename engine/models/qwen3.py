"""Qwen3: each query and key head is normalised."""

from engine.config import JsonConfig
from engine.models import qwen2
from engine.models.decoder import Decoder
from engine.models.family import Family
from engine.models.layers import Heads


def decoder(config: JsonConfig) -> Decoder:
    bias = config.flag("attention_bias")
    return Decoder(Heads(qkv_bias=bias, output_bias=bias, qk_norm=True))


FAMILY = Family(
    "qwen3",
    ("Qwen3ForCausalLM",),
    decoder,
    {**qwen2.DEFAULTS, "head_dim": 128},
    attention_keys=("use_qk_norm",),
)
