"""Refuses a config that sets an attention or RoPE key which the model's family does not implement.

Ignoring such a key would give fluent but wrong output. `rope.py` checks the keys inside `rope_scaling` and
`rope_parameters` in the same way.
"""

import re
from collections.abc import Collection

from engine.config import EngineError, JsonConfig

# A key that contains one of these words may change the output. The first match names the feature in the error.
_WORDS_BY_FEATURE = {
    "MLA": "(?:kv|q)_lora_rank|qk_(?:nope|rope)_head_dim",
    "position embedding": "m?rope|nope|rotary|alibi|position_embeddings?",
    "attention": "attn|attention|qk|qkv|window|causal|sinks?|softcap(?:ping)?|llama_4_scaling",
}
# These keys say how a library should train the model, or which of its kernels to use. No output depends on them.
_WITHOUT_EFFECT = re.compile("^_|dropout|pdrop|implementation|flash|fuse|recompute")
# The values that describe what the engine does anyway. For any other key, those are false, null, 0 and empty values.
_ENGINE_BEHAVIOUR = {"is_causal": True, "use_rope": True, "position_embedding_type": "rope", "rope_scaling_factor": 1}


def check_unsupported_keys(config: JsonConfig, known_keys: Collection[str]) -> None:
    for key, value in config.values.items():
        if value is None or key in known_keys or _WITHOUT_EFFECT.search(key):
            continue
        feature = _feature_of(key)
        matches_engine = value == _ENGINE_BEHAVIOUR[key] if key in _ENGINE_BEHAVIOUR else not value
        if feature and not matches_engine:
            raise unsupported_key(config, key, feature)


def unsupported_key(config: JsonConfig, key: str, feature: str) -> EngineError:
    return EngineError(
        f"{config.name(key)} is {config.values[key]!r:.80}. The engine does not implement this {feature} setting for "
        "this architecture, and ignoring it could change the model's output; if it has no effect on this model, "
        "delete it"
    )


def _feature_of(key: str) -> str | None:
    for feature, words in _WORDS_BY_FEATURE.items():
        if re.search(f"(?:^|_)(?:{words})(?:_|$)", key):
            return feature
    return None
