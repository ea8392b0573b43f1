"""Reads a checkpoint's rotary position embedding (RoPE) settings, and computes the frequency of each rotated pair."""

import math
from collections.abc import Callable

from engine.config import EngineError, JsonConfig, RopeConfig
from engine.config.errors import check_choice, check_number
from engine.models.unsupported_keys import unsupported_key

# These keys may stand at the top level of the config, or inside its RoPE section.
_INHERITED_KEYS = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", "original_max_position_embeddings")
ROPE_KEYS = ("rope_parameters", "rope_scaling", *_INHERITED_KEYS)

_YARN_KEYS = ("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attention_factor", "attn_factor")
_KEYS_BY_ROPE_TYPE = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", *_YARN_KEYS),
    "longrope": ("factor", "short_factor", "long_factor", "attention_factor"),
}
# With these values, a key that is not read has no effect. `finetuned` matters only to dynamic YaRN.
_NEUTRAL_VALUES = {"factor": (1,), "extrapolation_factor": (1,), "finetuned": (True, False)}


def read_rope(config: JsonConfig, head_dim: int) -> RopeConfig:
    """Reads `rope_parameters`, or the older spelling: `rope_theta` with an optional `rope_scaling`."""
    section = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    settings: dict[str, object] = {}
    # A user may add `rope_scaling` to a config whose theta is in `rope_parameters`.
    for parent in config, config.section("rope_parameters"):
        settings |= {key: parent.values[key] for key in _INHERITED_KEYS if key in parent}
    settings |= {key: value for key, value in section.values.items() if value is not None}
    rope = JsonConfig(settings, section.source)

    rope_type = rope.text("rope_type", rope.text("type", "default"))
    check_choice(rope.name("rope_type"), rope_type, _SCALINGS)
    _check_keys(section, rope_type)
    rotary_dim = int(head_dim * rope.number("partial_rotary_factor", 1.0))
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise EngineError(f"{config.source}: RoPE would rotate {rotary_dim} of {head_dim} dimensions; expected pairs")
    theta = _theta(rope)
    unscaled = [theta ** (-dim / rotary_dim) for dim in range(0, rotary_dim, 2)]
    return _SCALINGS[rope_type](rope, unscaled)


def _check_keys(section: JsonConfig, rope_type: str) -> None:
    known_keys = {"rope_type", "type", *_INHERITED_KEYS, *_KEYS_BY_ROPE_TYPE[rope_type]}
    for key, value in section.values.items():
        is_neutral = value is None or value in _NEUTRAL_VALUES.get(key, ())
        if key not in known_keys and not is_neutral:
            raise unsupported_key(section, key, "RoPE")


def _theta(rope: JsonConfig) -> float:
    return check_number(rope.name("rope_theta"), rope.number("rope_theta", 10_000.0), 1, exclusive_minimum=True)


def _trained_length(rope: JsonConfig) -> int:
    key = "original_max_position_embeddings"
    return rope.integer(key if key in rope else "max_position_embeddings")


def _scaled_length(rope: JsonConfig, factor: float) -> int:
    return int(min(_trained_length(rope) * factor, 2**31 - 1))


def _interpolate(frequency: float, factor: float, weight: float) -> float:
    """Blends a frequency with one that is `factor` times lower. `weight`, clamped to [0, 1], is the lower one's."""
    weight = min(max(weight, 0.0), 1.0)
    return frequency * (1 - weight) + frequency / factor * weight


def _no_scaling(rope: JsonConfig, unscaled: list[float]) -> RopeConfig:
    return RopeConfig(tuple(unscaled))


def _linear_scaling(rope: JsonConfig, unscaled: list[float]) -> RopeConfig:
    factor = rope.number("factor")
    return RopeConfig(tuple(frequency / factor for frequency in unscaled), scaled_length=_scaled_length(rope, factor))


def _llama3_scaling(rope: JsonConfig, unscaled: list[float]) -> RopeConfig:
    """Slows down the pairs that make few rotations within the trained length, and leaves the fast pairs alone."""
    factor, low, high = rope.number("factor"), rope.number("low_freq_factor"), rope.number("high_freq_factor")
    rotations_per_frequency = _trained_length(rope) / math.tau
    frequencies = []
    for frequency in unscaled:
        weight = (high - frequency * rotations_per_frequency) / max(high - low, 1e-9)
        frequencies.append(_interpolate(frequency, factor, weight))
    return RopeConfig(tuple(frequencies))


def _yarn_scaling(rope: JsonConfig, unscaled: list[float]) -> RopeConfig:
    trained_length = _trained_length(rope)
    factor = rope.number("factor") if "factor" in rope else rope.integer("max_position_embeddings") / trained_length

    def pair_with_rotations(rotations: float) -> float:
        """Returns the index of the pair that makes this many rotations within the trained length."""
        return len(unscaled) * math.log(trained_length / (rotations * math.tau)) / math.log(_theta(rope))

    ramp_start = pair_with_rotations(rope.number("beta_fast", 32))
    ramp_end = pair_with_rotations(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        ramp_start, ramp_end = math.floor(ramp_start), math.ceil(ramp_end)
    ramp_start, ramp_end = max(ramp_start, 0), min(ramp_end, 2 * len(unscaled) - 1)
    ramp_length = ramp_end - ramp_start or 1e-3
    frequencies = tuple(
        _interpolate(frequency, factor, (pair - ramp_start) / ramp_length) for pair, frequency in enumerate(unscaled)
    )
    mla_score_factor = 1.0
    if rope.values.get("mscale_all_dim"):
        mla_score_factor = _yarn_mscale(factor, rope.number("mscale_all_dim")) ** 2
    return RopeConfig(frequencies, _yarn_magnitude(rope, factor), mla_score_factor, _scaled_length(rope, factor))


def _yarn_mscale(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_magnitude(rope: JsonConfig, factor: float) -> float:
    """transformers' `attention_factor` replaces the computed magnitude, and vLLM's `attn_factor` multiplies it."""
    magnitude = _yarn_mscale(factor, 1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        magnitude = _yarn_mscale(factor, rope.number("mscale")) / _yarn_mscale(factor, rope.number("mscale_all_dim"))
    if "attention_factor" in rope and rope.number("attn_factor", 1.0) != 1:
        raise EngineError(f"{rope.source} has both attention_factor and attn_factor, which conflict; delete one")
    return rope.number("attention_factor", magnitude * rope.number("attn_factor", 1.0))


def _longrope_scaling(rope: JsonConfig, unscaled: list[float]) -> RopeConfig:
    """Divides each frequency by its own factor. One list of factors is for the trained length, and one for more."""
    trained_length, max_positions = _trained_length(rope), rope.integer("max_position_embeddings")
    factor = max(rope.number("factor", max_positions / trained_length), 1)
    magnitude = rope.number("attention_factor", math.sqrt(1 + math.log(factor) / math.log(max(trained_length, 2))))

    def divided_by(key: str) -> tuple[float, ...]:
        divisors = [check_number(rope.name(key), item, 0, exclusive_minimum=True) for item in rope.items(key)]
        if len(divisors) != len(unscaled):
            raise EngineError(f"{rope.name(key)} has {len(divisors)} entries; expected {len(unscaled)}")
        return tuple(frequency / divisor for frequency, divisor in zip(unscaled, divisors, strict=True))

    long_context = RopeConfig(divided_by("long_factor"), magnitude, scaled_length=max(max_positions, trained_length))
    return RopeConfig(divided_by("short_factor"), magnitude, scaled_length=trained_length, long_context=long_context)


_SCALINGS: dict[str, Callable[[JsonConfig, list[float]], RopeConfig]] = {
    "default": _no_scaling,
    "linear": _linear_scaling,
    "llama3": _llama3_scaling,
    "yarn": _yarn_scaling,
    "longrope": _longrope_scaling,
}
