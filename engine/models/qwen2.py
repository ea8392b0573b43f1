"""Qwen2 and Qwen2.5: biases on Q, K and V."""

from engine.models.decoder import Decoder
from engine.models.family import Family
from engine.program.ops import Value
from engine.program.recorder import Recorder
from engine.spec import Config


def forward(net: Recorder, config: Config) -> Value:
    return Decoder(qkv_bias=True).forward(net)


DEFAULTS = {
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "max_position_embeddings": 32768,
}
FAMILY = Family("qwen2", ("Qwen2ForCausalLM",), forward, DEFAULTS)
