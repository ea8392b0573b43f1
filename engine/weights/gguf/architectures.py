"""How each architecture that the engine reads from GGUF files corresponds to a family's config and tensor names."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from engine.config import EngineError

# From the metadata keys, after the architecture's name and a dot, to the keys of config.json.
_COMMON_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_GRANITE_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_WINDOW_KEYS = {"attention.sliding_window": "sliding_window"}

# From a GGUF tensor's name, without "blk.N." and without ".weight" or ".bias", to the name of its module.
_COMMON_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    extra_keys: Mapping[str, str] = field(default_factory=dict)
    extra_modules: Mapping[str, str] = field(default_factory=dict)
    constants: Mapping[str, object] = field(default_factory=dict)  # settings that llama.cpp does not store
    interleaves_rope: bool = False  # the converter has reordered the rows of Q and K
    norm_offset: float = 0  # the converter has added this to each norm's weight

    @property
    def keys(self) -> dict[str, str]:
        return {**_COMMON_KEYS, **self.extra_keys}

    @property
    def modules(self) -> dict[str, str]:
        return {**_COMMON_MODULES, **self.extra_modules}


def _expert_modules(block: str, gate: str, up: str, down: str) -> dict[str, str]:
    experts = f"{block}.experts.{{expert}}"
    return {
        "ffn_gate_inp": f"{block}.gate",
        "ffn_gate_exps": f"{experts}.{gate}",
        "ffn_up_exps": f"{experts}.{up}",
        "ffn_down_exps": f"{experts}.{down}",
    }


_MIXTRAL = Architecture(
    "mixtral", extra_modules=_expert_modules("block_sparse_moe", "w1", "w3", "w2"), interleaves_rope=True
)
_ARCHITECTURES = {
    "llama": Architecture("llama", interleaves_rope=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture(
        "qwen3_moe",
        extra_modules=_expert_modules("mlp", "gate_proj", "up_proj", "down_proj"),
        constants={"norm_topk_prob": True},
    ),
    "granite": Architecture("granite", _GRANITE_KEYS, interleaves_rope=True),
    "granitemoe": Architecture(
        "granitemoe",
        _GRANITE_KEYS,
        extra_modules={
            "ffn_gate_inp": "block_sparse_moe.router.layer",
            "ffn_gate_exps": "block_sparse_moe.input_linear",
            "ffn_down_exps": "block_sparse_moe.output_linear",
        },
        interleaves_rope=True,
    ),
    "gemma3": Architecture(
        "gemma3_text",
        _WINDOW_KEYS | {"rope.freq_base_swa": "rope_local_base_freq"},
        extra_modules={
            "post_attention_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        },
        norm_offset=1,
    ),
    "phi3": Architecture("phi3", _WINDOW_KEYS, extra_modules={"ffn_up": "mlp.gate_up_proj"}),
}


def architecture_named(name: str, *, has_experts: bool) -> Architecture:
    """llama.cpp counts Mistral and Mixtral as Llama."""
    if name not in _ARCHITECTURES:
        raise EngineError(
            f"the GGUF file's architecture is {name!r:.80}, but from GGUF files the engine reads only "
            f"{', '.join(_ARCHITECTURES)}; use the model's safetensors checkpoint"
        )
    return _MIXTRAL if name == "llama" and has_experts else _ARCHITECTURES[name]
