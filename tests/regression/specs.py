"""Model specs for the regression suites, read from configs as a checkpoint's would be."""

from hypothesis import settings

from engine.config import JsonConfig, ModelConfig

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

BASE = {
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "max_position_embeddings": 128,
}


def model_spec(*, gated=False, **config):
    return ModelConfig.from_config(JsonConfig(BASE | config), gated=gated)
