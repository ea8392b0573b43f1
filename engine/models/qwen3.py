"""Qwen3: each query and key head is normalised."""

from engine.models import qwen2
from engine.models.decoder import Decoder
from engine.models.family import Family
from engine.program.ops import Value
from engine.program.recorder import Recorder
from engine.spec import Config


def forward(net: Recorder, config: Config) -> Value:
    bias = config.flag("attention_bias")
    return Decoder(qkv_bias=bias, output_bias=bias, qk_norm=True).forward(net)


FAMILY = Family("qwen3", ("Qwen3ForCausalLM",), forward, {**qwen2.DEFAULTS, "head_dim": 128})
