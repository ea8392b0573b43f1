"""Granite 3: Llama with constant multipliers on the embedding, the attention scores, each block and the logits.

The multipliers need no op of their own. Instead of multiplying each block's output by `residual_multiplier`, the hidden
state is kept divided by it. Every block starts with an RMSNorm, which gives the same result for the divided state if
its epsilon is divided by the multiplier's square.
"""

from collections.abc import Callable
from dataclasses import replace

from engine.config import JsonConfig, LayerConfig, ModelConfig, MoEConfig
from engine.models import llama
from engine.models.family import Family
from engine.models.layers import EMBEDDING, lm_head
from engine.models.rope import read_rope
from engine.models.standard_config import read_attention, read_head_dim, read_model, read_num_layers
from engine.program.ops import Value
from engine.program.recorder import Recorder

DEFAULTS = {
    "max_position_embeddings": 2048,
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}
EXTRA_KEYS = ("attention_multiplier",)

Mlp = Callable[[Recorder, JsonConfig, int, str, Value], Value]


def parse_config(config: JsonConfig, moe: MoEConfig | None = None) -> ModelConfig:
    attention = replace(read_attention(config), scale=config.number("attention_multiplier"))
    mlp_size = 0 if moe else config.integer("intermediate_size")
    layers = [LayerConfig(attention, mlp_size, moe)] * read_num_layers(config)
    model = read_model(config, layers, read_rope(config, read_head_dim(config)))
    return replace(model, norm_eps=model.norm_eps / config.number("residual_multiplier") ** 2)


def forward(net: Recorder, config: JsonConfig, mlp: Mlp = llama.mlp) -> Value:
    x = net.embed(EMBEDDING, scale=config.number("embedding_multiplier") / config.number("residual_multiplier"))
    rope_table = net.rope_table(net.model.rope)
    for layer in range(net.model.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        x = llama.attention(net, config, layer, prefix, x, rope_table)
        if layer == net.model.num_hidden_layers - 1:
            x = net.select_logit_rows(x)
        x = mlp(net, config, layer, prefix, x)
    logits_scale = 1 if net.model.pooling else 1 / config.number("logits_scaling")
    return lm_head(net, x, norm=net.norm("model.norm", scale=logits_scale))


FAMILY = Family(
    model_type="granite",
    architectures=("GraniteForCausalLM",),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
    extra_keys=EXTRA_KEYS,
)
