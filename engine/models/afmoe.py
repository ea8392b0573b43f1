"""AFMoE (Trinity): gated attention, RoPE in window layers only, and a norm after each half as well as before it."""

from collections.abc import Mapping

from engine.config import JsonConfig, MoEConfig
from engine.config.model import MAX_LAYERS
from engine.models.decoder import Decoder
from engine.models.family import Family
from engine.models.layers import Heads, Mlp
from engine.program.ops import Value
from engine.program.recorder import Recorder


class Sandwich(Decoder):
    def attend(self, net: Recorder, layer: int, block: str, x: Value, rope_table: Value) -> Value:
        before, after = (net.norm(f"{block}.{name}_layernorm", x.width) for name in ("input", "post_attention"))
        return net.normalise(
            self.attention(net, layer, f"{block}.self_attn", x, rope_table, before, None), after, residual=x
        )

    def feed_forward(self, net: Recorder, layer: int, block: str, x: Value) -> Value:
        before, after = (net.norm(f"{block}.{name}_layernorm", x.width) for name in ("pre_mlp", "post_mlp"))
        return net.normalise(self.mlp(net, layer, f"{block}.mlp", x, before, None), after, residual=x)


def decoder(config: JsonConfig) -> Decoder:
    bias = config.flag("attention_bias")
    return Sandwich(
        Heads(qkv_bias=bias, output_bias=bias, qk_norm=True, rope_in_windows_only=True),
        Mlp(router="router.gate", correction="expert_bias"),
        embedding_scale=config.integer("hidden_size") ** 0.5 if config.flag("mup_enabled") else 1.0,
    )


def moe(config: JsonConfig, layer: int) -> tuple[MoEConfig, int] | None:
    if layer < config.integer("num_dense_layers", 1, least=0):
        return None
    experts, active = config.integer("num_experts", 64), config.integer("num_experts_per_tok", 6)
    size, scale = config.integer("moe_intermediate_size", 1408), config.number("route_scale", 1.0)
    return MoEConfig(experts, active, size, "sigmoid", scale=scale), config.integer("num_shared_experts", 2, least=0)


def implied(config: JsonConfig) -> Mapping[str, object]:
    every, count = config.integer("global_attn_every_n_layers", 4), config.integer("num_hidden_layers", most=MAX_LAYERS)
    return {"layer_types": ["sliding_attention" if (layer + 1) % every else "full_attention" for layer in range(count)]}


DEFAULTS = {"head_dim": 128, "max_position_embeddings": 16384, "rms_norm_eps": 1e-5, "sliding_window": 1024}
FAMILY = Family(
    "afmoe",
    ("AfmoeForCausalLM",),
    decoder,
    DEFAULTS,
    fixed={"score_func": "sigmoid", "route_norm": True},
    implied=implied,
    moe=moe,
    gated=True,
    attention_keys=("use_qk_norm",),
)
