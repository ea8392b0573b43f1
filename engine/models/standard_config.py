"""Readers for the config keys that transformers spells alike in most families. A family calls those that apply."""

from collections.abc import Collection, Iterable

from engine.config import Activation, EngineError, HeadAttention, JsonConfig, LayerConfig, ModelConfig, RopeConfig
from engine.config.activation import ActivationKind
from engine.config.errors import check_choice, check_integer
from engine.config.model import MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS
from engine.models.rope import ROPE_KEYS

# The attention and RoPE keys that any family accepts. Fine-tuning tools copy the last four into the configs of families
# that have no such feature, where transformers ignores them. So does a family here that does not read them.
STANDARD_KEYS = (
    *ROPE_KEYS,
    "num_attention_heads",
    "dual_chunk_attention_config",
    "attention_bias",
    "sliding_window",
    "use_sliding_window",
    "max_window_layers",
)
_ACTIVATIONS: dict[str, ActivationKind] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


def read_num_layers(config: JsonConfig) -> int:
    return config.integer("num_hidden_layers", maximum=MAX_LAYERS)


def read_num_heads(config: JsonConfig) -> int:
    return config.integer("num_attention_heads", maximum=MAX_HEADS)


def read_head_dim(config: JsonConfig) -> int:
    return config.integer("head_dim", config.integer("hidden_size") // read_num_heads(config), maximum=MAX_HEAD_DIM)


def read_even_head_dim(config: JsonConfig, hidden_size_key: str, heads_key: str) -> int:
    """Returns the size of a head, in a family whose heads must share the hidden size evenly."""
    hidden_size, heads = config.integer(hidden_size_key), config.integer(heads_key, maximum=MAX_HEADS)
    if hidden_size % heads:
        raise EngineError(f"{config.name(hidden_size_key)} is {hidden_size}, which {heads} heads cannot share evenly")
    return check_integer(f"the size of a head in {config.source}", hidden_size // heads, 1, MAX_HEAD_DIM)


def read_attention(config: JsonConfig, window: int | None = None) -> HeadAttention:
    """Reads multi-head or grouped-query attention, with the usual scale of 1 / sqrt(head_dim)."""
    heads, head_dim = read_num_heads(config), read_head_dim(config)
    kv_heads = config.integer("num_key_value_heads", heads)
    return HeadAttention(heads, kv_heads, head_dim, scale=head_dim**-0.5, window=window)


def read_windows(
    config: JsonConfig, key: str = "layer_types", full: object = "full_attention", sliding: object = "sliding_attention"
) -> list[int | None]:
    """Returns each layer's sliding window, or None, from a list under `key` that has `full` or `sliding` for each."""
    layer_types = read_layer_types(config, key, (full, sliding))
    return [config.integer("sliding_window") if layer_type == sliding else None for layer_type in layer_types]


def read_layer_types(config: JsonConfig, key: str, choices: Collection[object]) -> list[object]:
    """Returns the list under `key`, which must have one of `choices` for each layer."""
    num_layers = read_num_layers(config)
    layer_types = config.items(key)[:num_layers]  # further entries belong to MTP layers
    if len(layer_types) < num_layers:
        raise EngineError(
            f"{config.name(key)} has {len(layer_types)} entries; expected one for each of {num_layers} layers"
        )
    for layer_type in layer_types:
        check_choice(f"an entry of {config.name(key)}", layer_type, choices)
    return layer_types


def read_periodic_windows(config: JsonConfig, period: int) -> list[int | None]:
    """Like `read_windows`. If there is no `layer_types`, the last of every `period` layers has full attention."""
    if "layer_types" in config:
        return read_windows(config)
    layers = range(read_num_layers(config))
    return [config.integer("sliding_window") if (layer + 1) % period else None for layer in layers]


def _require_silu(config: JsonConfig) -> None:
    check_choice(config.name("hidden_act"), config.text("hidden_act", "silu"), ("silu", "swish"))


def read_activation(config: JsonConfig, key: str) -> Activation:
    name = config.text(key)
    check_choice(config.name(key), name, _ACTIVATIONS)
    return Activation(_ACTIVATIONS[name])


def require_value(config: JsonConfig, key: str, implemented: object) -> None:
    """Refuses a config that sets `key` to anything but the one value that the family implements."""
    if key in config:
        check_choice(config.name(key), config.values[key], (implemented,))


def read_model(
    config: JsonConfig, layers: Iterable[LayerConfig], rope: RopeConfig, *, requires_silu: bool = True
) -> ModelConfig:
    """Reads the keys that do not belong to a layer, for a model with RMSNorm and RoPE."""
    if requires_silu:
        _require_silu(config)
    return ModelConfig(
        vocab_size=config.integer("vocab_size"),
        hidden_size=config.integer("hidden_size"),
        layers=tuple(layers),
        max_positions=_read_max_positions(config, rope),
        rope=rope,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied_embeddings=config.flag("tie_word_embeddings"),
    )


def _read_max_positions(config: JsonConfig, rope: RopeConfig) -> int:
    if rope.long_context:  # a longer context needs other frequencies; see ModelConfig.for_context_length
        return rope.scaled_length
    max_positions = max(config.integer("max_position_embeddings"), rope.scaled_length)
    if "dual_chunk_attention_config" not in config:
        return max_positions
    # Dual chunk attention, as in Qwen2.5-1M, is not implemented. Within its first chunk it is ordinary attention.
    section = config.section("dual_chunk_attention_config")
    chunk_size = section.integer("chunk_size")
    local_size = section.integer("local_size", 0, minimum=0, maximum=chunk_size - 1)
    return min(max_positions, chunk_size - local_size)
