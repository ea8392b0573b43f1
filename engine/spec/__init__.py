"""The facts that every other part of the engine reads and none works out again. Standard library only."""

from engine.spec.budget import StepBudget
from engine.spec.cache import CacheLayout, LayerCache
from engine.spec.config import Config
from engine.spec.errors import EngineError
from engine.spec.mixture import Mixture
from engine.spec.model import HeadAttention, LatentAttention, LayerSpec, ModelSpec
from engine.spec.rope import Rope
from engine.spec.sampling import SamplingParams
from engine.spec.shard import Cut, ShardPlan
from engine.spec.speculation import Speculation

__all__ = [
    "CacheLayout",
    "Config",
    "Cut",
    "EngineError",
    "HeadAttention",
    "LatentAttention",
    "LayerCache",
    "LayerSpec",
    "Mixture",
    "ModelSpec",
    "Rope",
    "SamplingParams",
    "ShardPlan",
    "Speculation",
    "StepBudget",
]
