"""ERNIE 4.5, dense: RoPE pairs neighbouring dimensions, and one flag puts a bias on every projection."""

from engine.config import JsonConfig
from engine.models.decoder import WINDOW_KEYS, Decoder
from engine.models.family import Family
from engine.models.layers import Heads, Mlp


def decoder(config: JsonConfig) -> Decoder:
    bias = config.flag("use_bias")
    return Decoder(Heads(qkv_bias=bias, output_bias=bias, interleaved_rope=True), Mlp(bias=bias))


DEFAULTS = {
    "head_dim": 128,
    "num_key_value_heads": 2,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000,
    "tie_word_embeddings": True,
}
FAMILY = Family("ernie4_5", ("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM"), decoder, DEFAULTS, WINDOW_KEYS)
