"""Translates a GGUF file's metadata into the keys of config.json."""

from collections.abc import Mapping
from typing import Any

from engine.config import EngineError, JsonConfig
from engine.config.errors import check_choice
from engine.weights.gguf.architectures import Architecture
from engine.weights.gguf.tensors import GgufTensor
from engine.weights.gguf.weights import read_vector

# From the keys after "rope.scaling." to those of `rope_scaling`.
_SCALING_KEYS = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "attn_factor": "attention_factor",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_ext_factor": "extrapolation_factor",
}
_GEMMA3_27B_LAYERS = 62  # llama.cpp does not store Gemma's attention scale, and recognises this model by its depth


def model_config(
    settings: JsonConfig, tensors: Mapping[str, GgufTensor], architecture: Architecture
) -> dict[str, object]:
    """`settings` is the metadata whose keys start with the architecture's name, without that prefix."""
    if "token_embd.weight" not in tensors:
        raise EngineError(f"{settings.source} lacks the tensor token_embd.weight, so it is not a language model")
    hidden_size, heads = settings.integer("embedding_length"), settings.integer("attention.head_count")
    head_dim = settings.integer("attention.key_length", hidden_size // heads)
    check_choice(
        settings.name("attention.value_length"), settings.integer("attention.value_length", head_dim), [head_dim]
    )

    config: dict[str, Any] = {"num_key_value_heads": heads, "head_dim": head_dim, **architecture.constants}
    for key, value in settings.values.items():
        if key in architecture.keys:
            config[architecture.keys[key]] = value
        elif key not in ("attention.value_length", "rope.dimension_count") and not key.startswith("rope.scaling."):
            config[key.replace(".", "_")] = value  # the family refuses this if it is an attention or RoPE setting
    config |= {
        "model_type": architecture.model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "sliding_window": config.get("sliding_window") or None,
        # The half keeps the product with the head's size from being rounded down.
        "partial_rotary_factor": min((settings.integer("rope.dimension_count", head_dim) + 0.5) / head_dim, 1),
        "rope_scaling": _rope_scaling(settings, tensors),
    }
    if architecture.model_type == "gemma3_text":
        is_largest = settings.integer("block_count") == _GEMMA3_27B_LAYERS
        config["query_pre_attn_scalar"] = hidden_size / heads if is_largest else head_dim
    return config


def _rope_scaling(settings: JsonConfig, tensors: Mapping[str, GgufTensor]) -> dict[str, object] | None:
    if "rope_freqs.weight" in tensors:  # Llama 3's scaling, as a divisor for each frequency
        divisors = read_vector(tensors["rope_freqs.weight"])
        return {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors}

    scaling: dict[str, object] = {}
    for key, value in settings.values.items():
        name = key.removeprefix("rope.scaling.")
        if name not in (key, "type"):
            scaling[_SCALING_KEYS.get(name, name)] = value
    if {"rope_factors_short.weight", "rope_factors_long.weight"} <= tensors.keys():
        divisors_by_key = {
            f"{name}_factor": read_vector(tensors[f"rope_factors_{name}.weight"]) for name in ("short", "long")
        }
        return {**scaling, "rope_type": "longrope", **divisors_by_key}
    rope_type = settings.text("rope.scaling.type", "linear" if "factor" in scaling else "none")
    return None if rope_type == "none" else {**scaling, "rope_type": rope_type}
