"""Rotary position embedding: the frequency of each pair of dimensions, from either config spelling."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from engine.config.attention_keys import unsupported_key
from engine.config.errors import EngineError, check_choice, check_number
from engine.config.json_config import JsonConfig

_INHERITED_KEYS = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", "original_max_position_embeddings")
_YARN_KEYS = ("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attention_factor", "attn_factor")
_KEYS_OF_KIND = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", *_YARN_KEYS),
}
# With these values, a key that is not read has no effect. `finetuned` matters only to dynamic YaRN.
_NEUTRAL_VALUES = {"factor": (1,), "extrapolation_factor": (1,), "finetuned": (True, False)}


@dataclass(frozen=True)
class RopeConfig:
    frequencies: tuple[float, ...]  # radians a position, one for each rotated pair
    magnitude: float = 1.0  # multiplies both cosine and sine
    latent_gain: float = 1.0  # multiplies MLA's whole scores, the part that is not turned too
    scaled_length: int = 0  # the context length that scaling makes possible; 0 if the config's own limit holds

    @classmethod
    def from_config(cls, config: JsonConfig, head_dim: int) -> "RopeConfig":
        """Reads `rope_parameters`, or the older `rope_scaling` beside `rope_theta`."""
        own = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
        inherited = {key: config.values[key] for key in _INHERITED_KEYS if key in config}
        # A user may add `rope_scaling` to a config whose theta is in `rope_parameters`.
        parameters = config.section("rope_parameters")
        inherited |= {key: parameters.values[key] for key in _INHERITED_KEYS if key in parameters}
        rope = JsonConfig(inherited | {key: value for key, value in own.values.items() if key in own}, own.source)
        kind = rope.text("rope_type", rope.text("type", "default"))
        check_choice(rope.name("rope_type"), kind, _KINDS)
        _check_keys(own, kind)
        width = int(head_dim * rope.number("partial_rotary_factor", 1.0))
        if width % 2 or not 0 < width <= head_dim:
            raise EngineError(f"{config.source}: RoPE would turn {width} of {head_dim} dimensions; expected pairs")
        theta = _theta(rope)
        return _KINDS[kind](rope, [theta ** (-i / width) for i in range(0, width, 2)])


def _check_keys(section: JsonConfig, kind: str) -> None:
    understood = {"rope_type", "type", *_INHERITED_KEYS, *_KEYS_OF_KIND[kind]}
    for key, value in section.values.items():
        is_neutral = key in _NEUTRAL_VALUES and value in _NEUTRAL_VALUES[key]
        if key in section and key not in understood and not is_neutral:
            raise unsupported_key(section, key)


def _theta(rope: JsonConfig) -> float:
    return check_number(rope.name("rope_theta"), rope.number("rope_theta", 10_000.0), 1, above=True)


def _trained_length(rope: JsonConfig) -> int:
    key = "original_max_position_embeddings"
    return rope.integer(key if key in rope else "max_position_embeddings")


def _scaled_length(rope: JsonConfig, factor: float) -> int:
    return int(min(_trained_length(rope) * factor, 2**31 - 1))


def _stretch(frequency: float, factor: float, share: float) -> float:
    """Blends a frequency with its `factor` times slower self; `share`, clamped to [0, 1], is the latter's."""
    share = min(max(share, 0.0), 1.0)
    return frequency * (1 - share) + frequency / factor * share


def _default(rope: JsonConfig, base: list[float]) -> RopeConfig:
    return RopeConfig(tuple(base))


def _linear(rope: JsonConfig, base: list[float]) -> RopeConfig:
    factor = rope.number("factor")
    return RopeConfig(tuple(frequency / factor for frequency in base), scaled_length=_scaled_length(rope, factor))


def _llama3(rope: JsonConfig, base: list[float]) -> RopeConfig:
    factor, low, high = rope.number("factor"), rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = _trained_length(rope) / math.tau
    return RopeConfig(tuple(_stretch(f, factor, (high - f * turns) / max(high - low, 1e-9)) for f in base))


def _yarn(rope: JsonConfig, base: list[float]) -> RopeConfig:
    trained = _trained_length(rope)
    factor = rope.number("factor") if "factor" in rope else rope.integer("max_position_embeddings") / trained

    def pair_that_turns(times: float) -> float:
        return len(base) * math.log(trained / (times * math.tau)) / math.log(_theta(rope))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(base) - 1)
    magnitude = gain(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        magnitude = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    frequencies = (_stretch(f, factor, (i - first) / (last - first or 1e-3)) for i, f in enumerate(base))
    latent_gain = gain(rope.number("mscale_all_dim")) ** 2 if rope.values.get("mscale_all_dim") else 1.0
    # transformers' `attention_factor` replaces the magnitude, and vLLM's `attn_factor` multiplies it.
    if "attention_factor" in rope and rope.number("attn_factor", 1.0) != 1:
        raise EngineError(f"{rope.source} has both attention_factor and attn_factor, which conflict; delete one")
    magnitude = rope.number("attention_factor", magnitude * rope.number("attn_factor", 1.0))
    return RopeConfig(tuple(frequencies), magnitude, latent_gain, _scaled_length(rope, factor))


_KINDS: dict[str, Callable[[JsonConfig, list[float]], RopeConfig]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
