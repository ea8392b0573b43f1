"""Llama 2 and 3, and the models built like them, such as SmolLM2."""

from engine.config import JsonConfig
from engine.models.decoder import WINDOW_KEYS, Decoder
from engine.models.family import Family
from engine.models.layers import Heads, Mlp


def decoder(config: JsonConfig) -> Decoder:
    bias = config.flag("attention_bias")
    return Decoder(Heads(qkv_bias=bias, output_bias=bias), Mlp(bias=config.flag("mlp_bias")))


FAMILY = Family("llama", ("LlamaForCausalLM",), decoder, {"max_position_embeddings": 2048}, WINDOW_KEYS)
