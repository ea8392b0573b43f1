"""The engine's configuration, and the sizes that follow from it.

Other packages read these facts and never derive them again. This package imports only the standard library.
"""

from engine.config.activation import SILU, Activation
from engine.config.budget import StepBudget
from engine.config.cache import FULL_ATTENTION, RECURRENT_STATE, CacheGroup, CacheLayout, LayerCache
from engine.config.errors import EngineError
from engine.config.json_config import JsonConfig
from engine.config.model import HeadAttention, LatentAttention, LayerConfig, LinearAttention, ModelConfig
from engine.config.moe import MoEConfig
from engine.config.pooling import PoolingConfig
from engine.config.rope import RopeConfig
from engine.config.sampling import SamplingParams
from engine.config.shard import DimShard, ShardPlan
from engine.config.speculative import SpeculativeConfig

__all__ = [
    "FULL_ATTENTION",
    "RECURRENT_STATE",
    "SILU",
    "Activation",
    "CacheGroup",
    "CacheLayout",
    "DimShard",
    "EngineError",
    "HeadAttention",
    "JsonConfig",
    "LatentAttention",
    "LayerCache",
    "LayerConfig",
    "LinearAttention",
    "MoEConfig",
    "ModelConfig",
    "PoolingConfig",
    "RopeConfig",
    "SamplingParams",
    "ShardPlan",
    "SpeculativeConfig",
    "StepBudget",
]
