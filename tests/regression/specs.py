"""Model specs for the regression suites, read from configs as a checkpoint's would be."""

from hypothesis import settings

from engine.config import JsonConfig
from engine.models import afmoe, deepseek_v3, llama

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
    """A dense model: DeepSeek-V3 if the config has MLA's keys, AFMoE if its attention is gated, and otherwise Llama."""
    family = deepseek_v3 if "kv_lora_rank" in config else afmoe if gated else llama
    dense = {"first_k_dense_replace": 1024, "num_dense_layers": 1024}
    return family.FAMILY.model_config(JsonConfig(BASE | dense | config))
