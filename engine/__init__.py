"""An LLM inference engine. `LLM` is imported on first use, so this package imports without the `engine` extra."""

from typing import TYPE_CHECKING

from engine.config import EngineError, SamplingParams
from engine.config.engine_args import EngineArgs
from engine.config.errors import missing_extra
from engine.config.lora import LoRARequest
from engine.config.sampling import StructuredOutputsParams
from engine.frontend.outputs import (
    CompletionOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
    ScoringRequestOutput,
)

if TYPE_CHECKING:
    from engine.llm import LLM

__all__ = [
    "LLM",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineError",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
]


def __getattr__(name: str) -> object:
    """Imports `LLM` on first use, and says which extra to install if one of its dependencies is missing."""
    if name != "LLM":
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    try:
        from engine.llm import LLM
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(missing_extra(error), name=error.name) from None
    return LLM
