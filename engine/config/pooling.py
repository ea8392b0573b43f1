"""Describes a pooling model: one that gives a vector or a score for a text, and generates no tokens."""

from dataclasses import dataclass
from typing import Literal

PoolingMode = Literal["cls", "mean", "max", "lasttoken"]

# The key under which a checkpoint's sentence-transformers settings are added to the keys of its config.json.
POOLING_KEY = "pooling_config"


@dataclass(frozen=True)
class PoolingConfig:
    task: Literal["embed", "score"]
    mode: PoolingMode  # how the hidden states of a text's tokens become one
    size: int  # the length of the model's output vector
    normalize: bool = False  # whether an embedding is scaled to unit length
    sigmoid: bool = False  # whether a score is the sigmoid of the model's output
    lower_case: bool = False  # whether a text is put in lower case before it is tokenised
    prompt: str = ""  # is put in front of every text, or of a reranker's query
    truncates_left: bool = False  # whether truncation keeps the end of a text, and not its beginning
    is_matryoshka: bool = False  # whether the first dimensions of an embedding are an embedding too
    default_dimensions: int | None = None  # how many dimensions an embedding keeps if a request does not say
    mode_is_assumed: bool = False  # whether the checkpoint lacks the settings that name its mode
