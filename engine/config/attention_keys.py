"""Refuses a config that sets a RoPE or attention key which the engine does not read.

To ignore such a key would give fluent but wrong output, so it is an error. `rope.py` checks the keys within
`rope_scaling` and `rope_parameters` in the same way.
"""

import re
from collections.abc import Collection

from engine.config.errors import EngineError
from engine.config.json_config import JsonConfig

_ABOUT_ATTENTION = re.compile(
    "(?:^|_)(?:m?rope|nope|rotary|alibi|attn|attention|qk|qkv|window|causal|sinks?|softcap(?:ping)?|"
    "position_embeddings?|llama_4_scaling)(?:_|$)"
)
# These say how a library should train the model, or which of its kernels to use. No result depends on them.
_WITHOUT_EFFECT = re.compile("^_|dropout|pdrop|implementation|flash|fuse|recompute")

_READ = frozenset(
    {
        "attention_bias",
        "dual_chunk_attention_config",
        "global_attn_every_n_layers",
        "max_position_embeddings",
        "max_window_layers",
        "num_attention_heads",
        "original_max_position_embeddings",
        "partial_rotary_factor",
        "qk_head_dim",  # the sum of the next two, which transformers saves
        "qk_nope_head_dim",
        "qk_rope_head_dim",
        "rope_parameters",
        "rope_scaling",
        "rope_theta",
        "sliding_window",
        "use_sliding_window",
        "window_attn_skip_freq",
    }
)
# What the engine does anyway. For any other key, that is what false, null or an empty value stands for.
_ENGINE_BEHAVIOUR = {"is_causal": True, "use_rope": True, "position_embedding_type": "rope", "rope_scaling_factor": 1}


def check_attention_keys(config: JsonConfig, family_keys: Collection[str]) -> None:
    """`family_keys` are those that the model's family understands, beyond the keys that all families do."""
    understood = _READ.union(family_keys)
    for key, value in config.values.items():
        if value is None or key in understood or _WITHOUT_EFFECT.search(key) or not _ABOUT_ATTENTION.search(key):
            continue
        matches_engine = value == _ENGINE_BEHAVIOUR[key] if key in _ENGINE_BEHAVIOUR else not value
        if not matches_engine:
            raise unsupported_key(config, key)


def unsupported_key(config: JsonConfig, key: str) -> EngineError:
    return EngineError(
        f"{config.name(key)} is {config.values[key]!r:.80}. The engine does not implement this setting, and to ignore "
        "it could change the model's output; if it has no effect on this model, delete it"
    )
