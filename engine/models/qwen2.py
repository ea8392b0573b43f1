"""Qwen2 and Qwen2.5: biases on Q, K and V."""

from engine.config import JsonConfig
from engine.models.decoder import Decoder
from engine.models.family import Family
from engine.models.layers import Heads


def decoder(config: JsonConfig) -> Decoder:
    return Decoder(Heads(qkv_bias=True))


DEFAULTS = {
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "max_position_embeddings": 32768,
}
FAMILY = Family("qwen2", ("Qwen2ForCausalLM",), decoder, DEFAULTS)
