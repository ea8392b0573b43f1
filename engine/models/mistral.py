"""Mistral: no biases, and a sliding window unless the config sets it to null."""

from engine.config import JsonConfig
from engine.models.decoder import Decoder
from engine.models.family import Family


def decoder(config: JsonConfig) -> Decoder:
    return Decoder()


DEFAULTS = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}
FAMILY = Family("mistral", ("MistralForCausalLM",), decoder, DEFAULTS)
