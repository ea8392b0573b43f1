"""The sizes of published models, with options for each. Only as many layers are kept as there are kinds of them."""

_COMMON = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "num_hidden_layers": 2}


def _sizes(family, vocab, hidden, mlp, heads, kv_heads, **more):
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": mlp}
    return (
        _COMMON | sizes | {"model_type": family, "num_attention_heads": heads, "num_key_value_heads": kv_heads} | more
    )


LLAMA_8B = _sizes("llama", 128256, 4096, 14336, 32, 8)
SMOLLM2_135M = _sizes("llama", 49152, 576, 1536, 9, 3, tie_word_embeddings=True)
QWEN2_7B = _sizes("qwen2", 152064, 3584, 18944, 28, 4)
QWEN3_30B = _sizes("qwen3_moe", 151936, 2048, 6144, 32, 4, head_dim=128, moe_intermediate_size=768)
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
TRINITY_MINI = _sizes("afmoe", 200192, 2048, 6144, 32, 4, head_dim=128, moe_intermediate_size=1024, sliding_window=2048)
TRINITY_MINI |= {"num_experts": 128, "num_experts_per_tok": 8, "global_attn_every_n_layers": 2}
DEEPSEEK_V3 = _sizes("deepseek_v3", 129280, 7168, 18432, 128, 128, first_k_dense_replace=1, num_nextn_predict_layers=1)
DEEPSEEK_V3 |= {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_WINDOWS = {"window_attn_skip_freq": [0, 1], "sliding_window": 128}
_MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}

MODELS = {
    "llama-8b": (LLAMA_8B, {}),
    "llama-8b-wint8-fp8-kv": (LLAMA_8B, {"quantization": "wint8", "kv_cache_dtype": "fp8"}),
    "qwen2-7b-wint4-drafts": (QWEN2_7B, {"quantization": "wint4", "speculative_config": {"method": "ngram"}}),
    "smollm2-float32-2-ranks": (SMOLLM2_135M, {"dtype": "float32", "tensor_parallel_size": 2}),
    "qwen3-30b-float16": (QWEN3_30B, {"dtype": "float16"}),
    "trinity-mini": (TRINITY_MINI, {"kv_cache_dtype": "bfloat16"}),
    "deepseek-v3-8-ranks": (DEEPSEEK_V3 | _WINDOWS, {"tensor_parallel_size": 8} | _MTP),
}
