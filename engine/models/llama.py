"""Llama 2 and 3, and the models built like them, such as SmolLM2."""

from engine.models.decoder import WINDOW_KEYS, Decoder
from engine.models.family import Family
from engine.program.ops import Value
from engine.program.recorder import Recorder
from engine.spec import Config


def forward(net: Recorder, config: Config) -> Value:
    bias = config.flag("attention_bias")
    return Decoder(qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias")).forward(net)


FAMILY = Family("llama", ("LlamaForCausalLM",), forward, {"max_position_embeddings": 2048}, WINDOW_KEYS)
