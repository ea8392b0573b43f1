"""The result of reading a checkpoint's rotary position embedding (RoPE) settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RopeConfig:
    frequencies: tuple[float, ...]  # in radians per position, one for each rotated pair of dimensions
    magnitude: float = 1.0  # multiplies both the cosine and the sine
    mla_score_factor: float = 1.0  # YaRN's factor on all of MLA's attention score, its unrotated part included
    scaled_length: int = 0  # the context length that scaling makes possible; 0 if the config's own limit holds
    long_context: "RopeConfig | None" = None  # LongRoPE's other frequencies, for a context of up to its scaled_length


NO_ROPE = RopeConfig(frequencies=())
