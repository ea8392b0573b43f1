"""DeepSeek-V3 and R1: multi-head latent attention (MLA), and sigmoid routing within the best groups of experts."""

from dataclasses import replace

from engine.config import (
    EngineError,
    HeadAttention,
    JsonConfig,
    LatentAttention,
    LayerConfig,
    ModelConfig,
    MoEConfig,
    RopeConfig,
)
from engine.config.errors import check_choice
from engine.config.model import MAX_HEAD_DIM
from engine.models.family import Family, MtpSupport
from engine.models.layers import EMBEDDING, gated_mlp, lm_head, moe_mlp, o_proj
from engine.models.rope import read_rope
from engine.models.standard_config import (
    read_model,
    read_num_heads,
    read_num_layers,
    read_windows,
    require_value,
)
from engine.program.ops import Value
from engine.program.recorder import Recorder

DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_MLA_KEYS = ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "qk_head_dim", "rope_interleave")
_WINDOW_KEY = "window_attn_skip_freq"  # a list with a 1 for each layer that has a sliding window, and otherwise a 0
_LOW_RANK_NORM_EPS = 1e-6  # of the norms inside MLA, whatever the config's rms_norm_eps


def parse_config(config: JsonConfig) -> ModelConfig:
    require_value(config, "scoring_func", "sigmoid")
    require_value(config, "topk_method", "noaux_tc")
    require_value(config, "moe_layer_freq", 1)
    rope = _parse_rope(config)
    windows: list[int | None] = [None] * read_num_layers(config)
    if _WINDOW_KEY in config:
        windows = read_windows(config, _WINDOW_KEY, full=0, sliding=1)
    layers = [
        parse_layer(config, layer, _parse_attention(config, rope, window)) for layer, window in enumerate(windows)
    ]
    return read_model(config, layers, rope)


def _parse_rope(config: JsonConfig) -> RopeConfig:
    rope_dim = config.integer("qk_rope_head_dim", maximum=MAX_HEAD_DIM)
    rope = read_rope(config, rope_dim)
    if 2 * len(rope.frequencies) != rope_dim:
        raise EngineError(
            f"RoPE would rotate {2 * len(rope.frequencies)} dimensions, but MLA rotates all {rope_dim} of "
            "qk_rope_head_dim; leave out partial_rotary_factor"
        )
    return rope


def _parse_attention(config: JsonConfig, rope: RopeConfig, window: int | None) -> LatentAttention:
    if "kv_lora_rank" not in config:
        raise EngineError(f"DeepSeek-V3 uses MLA, but {config.source} has no kv_lora_rank")
    rope_dim = config.integer("qk_rope_head_dim", maximum=MAX_HEAD_DIM)
    nope_dim = config.integer("qk_nope_head_dim", maximum=MAX_HEAD_DIM)
    return LatentAttention(
        heads=read_num_heads(config),
        kv_lora_rank=config.integer("kv_lora_rank", maximum=MAX_HEAD_DIM),
        qk_rope_head_dim=rope_dim,
        qk_nope_head_dim=nope_dim,
        v_head_dim=config.integer("v_head_dim", maximum=MAX_HEAD_DIM),
        scale=(nope_dim + rope_dim) ** -0.5 * rope.mla_score_factor,
        q_lora_rank=config.integer("q_lora_rank") if "q_lora_rank" in config else None,
        window=window,
    )


def parse_layer(config: JsonConfig, layer: int, attention: HeadAttention | LatentAttention) -> LayerConfig:
    """The first `first_k_dense_replace` layers have a dense MLP, and all others have experts."""
    if layer < config.integer("first_k_dense_replace", minimum=0):
        return LayerConfig(attention, config.integer("intermediate_size"))
    moe = MoEConfig(
        experts=config.integer("n_routed_experts"),
        active=config.integer("num_experts_per_tok"),
        size=config.integer("moe_intermediate_size"),
        scoring="sigmoid",
        scale=config.number("routed_scaling_factor"),
        groups=config.integer("n_group"),
        active_groups=config.integer("topk_group"),
    )
    if not config.flag("norm_topk_prob"):
        moe = replace(moe, norm_floor=None)
    return LayerConfig(attention, config.integer("n_shared_experts", 0, minimum=0) * moe.size, moe)


def _parse_mtp_layer(config: JsonConfig) -> LayerConfig:
    layer, window = read_num_layers(config), None
    for window_flag in config.items(_WINDOW_KEY)[layer : layer + 1]:  # the list need not have an entry for this layer
        check_choice(f"an entry of {config.name(_WINDOW_KEY)}", window_flag, (0, 1))
        window = config.integer("sliding_window") if window_flag else None
    return parse_layer(config, layer, _parse_attention(config, _parse_rope(config), window))


def forward(net: Recorder, config: JsonConfig) -> Value:
    x = net.embed(EMBEDDING)
    rope_table = net.rope_table(net.model.rope)
    for layer in range(net.model.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        x = attention(net, config, layer, prefix, x, rope_table)
        if layer == net.model.num_hidden_layers - 1 and not net.model.has_mtp:
            x = net.select_logit_rows(x)
        x = mlp(net, layer, prefix, x)
    final_norm = net.norm("model.norm")
    if net.model.has_mtp:  # the MTP layer needs the hidden state of every token
        net.save_hidden_states(x, final_norm)
        x = net.select_logit_rows(x)
    return lm_head(net, x, norm=final_norm)


def attention(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value, rope_table: Value) -> Value:
    """Every rank computes the low-rank projections in full, and then only its own heads."""
    mla, module, bias = net.plan.latent_attention(layer), f"{prefix}.self_attn", config.flag("attention_bias")
    norm = net.norm(f"{prefix}.input_layernorm")

    def compress(name: str, width: int) -> Value:
        projection = {f"{module}.{name}": width}
        return net.linear(x, projection, biased=projection if bias else (), norm=norm)

    query_rows = net.plan.head_rows(layer, mla.qk_head_dim)
    if mla.q_lora_rank:
        compressed_q = compress("q_a_proj", mla.q_lora_rank)
        q_norm = net.norm(f"{module}.q_a_layernorm", mla.q_lora_rank, _LOW_RANK_NORM_EPS)
        queries = net.linear(compressed_q, {f"{module}.q_b_proj": query_rows}, norm=q_norm)
    else:
        queries = net.linear(x, {f"{module}.q_proj": query_rows}, norm=norm)
    compressed_kv = compress("kv_a_proj_with_mqa", mla.kv_lora_rank + mla.qk_rope_head_dim)
    heads = net.latent_attention(
        layer,
        queries,
        compressed_kv,
        rope_table,
        latent_norm=net.norm(f"{module}.kv_a_layernorm", mla.kv_lora_rank, _LOW_RANK_NORM_EPS),
        kv_b_proj=f"{module}.kv_b_proj",
        interleaved_rope=config.flag("rope_interleave"),
    )
    return o_proj(net, layer, module, heads, bias=bias, residual=x)


def mlp(net: Recorder, layer: int, prefix: str, x: Value) -> Value:
    norm = net.norm(f"{prefix}.post_attention_layernorm")
    moe = net.model.layers[layer].moe
    if not moe:
        return gated_mlp(net, layer, f"{prefix}.mlp", x, norm=norm, residual=x)
    correction_bias = net.tensor(f"{prefix}.mlp.gate.e_score_correction_bias", moe.experts)
    routes = net.route(layer, x, f"{prefix}.mlp.gate", norm=norm, correction_bias=correction_bias)
    return moe_mlp(net, layer, f"{prefix}.mlp", x, routes, norm=norm, residual=x)


def mtp_forward(net: Recorder, config: JsonConfig) -> Value:
    """Predicts token i + 2 from hidden state i and token i + 1, with the model's own embedding and head."""
    layer = net.model.num_hidden_layers
    prefix = f"model.layers.{layer}"
    x = net.linear_of_concatenation(
        f"{prefix}.eh_proj",
        (net.embed(EMBEDDING), net.norm(f"{prefix}.enorm")),
        (net.load_hidden_states(), net.norm(f"{prefix}.hnorm")),
    )
    x = attention(net, config, layer, prefix, x, net.rope_table(net.model.rope))
    x = mlp(net, layer, prefix, net.select_logit_rows(x))
    final_norm = net.norm(f"{prefix}.shared_head.norm")
    net.save_hidden_states(x, final_norm)  # for the next draft token
    return lm_head(net, x, norm=final_norm)


FAMILY = Family(
    model_type="deepseek_v3",
    architectures=("DeepseekV3ForCausalLM",),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
    extra_keys=(*_MLA_KEYS, _WINDOW_KEY),
    mtp=MtpSupport(_parse_mtp_layer, mtp_forward, tensor_prefix="model.layers.{layer}."),
)
