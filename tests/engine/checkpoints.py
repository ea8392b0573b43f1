"""The random checkpoints that are compared with transformers. The oracle reads this file too."""

from dataclasses import replace

from tests.engine.family_cases import (
    Gemma3Case,
    Gpt2Case,
    GptOssCase,
    GraniteMoeCase,
    MixtralCase,
    Phi3Case,
    Qwen3NextCase,
)
from tests.regression.checkpoints import AFMOE, DEEPSEEK, GLM, PROMPT, VOCAB, Case

__all__ = ["CASES", "MTP_CASES", "PROMPT", "REAL_MODEL", "VOCAB", "Case", "probed_tokens"]

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By the name of the oracle's file.
OTHER_REAL_MODELS = {"real-gpt2": "openai-community/gpt2", "real-granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
_ATTENTION, _MLP = ("q", "k", "v", "o"), ("gate", "up", "down")


def probed_tokens(position):
    """The tokens whose logprobs the oracle keeps for a position."""
    return [(position * 11 + 43 * i) % VOCAB for i in range(6)]


def _both_spellings(name, **rope):
    return {
        f"{name}-old-spelling": Case(settings={"rope_theta": 300.0, "rope_scaling": rope}),
        f"{name}-new-spelling": Case(settings={"rope_parameters": rope | {"rope_theta": 300.0}}),
    }


_SHORT = {"factor": 8.0, "original_max_position_embeddings": 32}
_WINDOW = {"use_sliding_window": True, "sliding_window": 9}
_QWEN_MOE = {"num_experts_per_tok": 3, "moe_intermediate_size": 23, "head_dim": 16}
_ERNIE_MOE = {"moe_num_experts": 9, "moe_k": 2, "moe_intermediate_size": 17, "moe_num_shared_experts": 2}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [8, 12]}
# transformers cannot read a matrix that ends within a block.
_WHOLE_BLOCKS = {"intermediate_size": 96, "moe_intermediate_size": 24, "q_lora_rank": 48, "kv_lora_rank": 36}
_WHOLE_BLOCKS |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 12, "v_head_dim": 8}
_MIXTRAL = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 27}
_GRANITE = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.22,
    "logits_scaling": 1.5,
}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 40, "sliding_window": 7, "tie_word_embeddings": True}
_GEMMA_ROPE = {"sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
_GEMMA_ROPE |= {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0}}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.5], "long_factor": [1.2, 3.0, 9.0]}
_GPT_OSS = _MIXTRAL | {"head_dim": 16, "sliding_window": 7, "swiglu_limit": 1.5}
PHI3_LONGROPE = Phi3Case("phi3", {"partial_rotary_factor": 0.5, "rope_scaling": _LONGROPE})
_RECURRENT = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 10, "head_dim": 16}
_RECURRENT |= {"linear_value_head_dim": 69, "linear_conv_kernel_dim": 4}
_RECURRENT |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_NEXT_MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 19}
_NEXT_MOE |= {"shared_expert_intermediate_size": 23}
_MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5}
_MULTIMODAL_ROPE |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}

CASES = {
    "llama": Case(),
    "llama-tied-bf16-sharded": Case(settings={"tie_word_embeddings": True}, dtype="bfloat16", shards=3),
    "llama-biases-fp16": Case(
        settings={"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
        biased=_ATTENTION + _MLP,
        dtype="float16",
    ),
    "llama-stray-window": Case(settings={"sliding_window": 5, "num_key_value_heads": 1}),
    "mistral-window": Case("mistral", {"sliding_window": 7, "head_dim": 20}),
    "mistral-no-window": Case("mistral", {"sliding_window": None, "head_dim": None}),
    "qwen2": Case("qwen2", {"sliding_window": 9, "rope_theta": 1e6}, ("q", "k", "v")),
    "qwen2-late-windows": Case("qwen2", _WINDOW | {"max_window_layers": 1}, ("q", "k", "v")),
    "qwen3": Case("qwen3", {"head_dim": 64, "tie_word_embeddings": True}, dtype="bfloat16"),
    "qwen3-layer-types": Case(
        "qwen3",
        _WINDOW
        | {"head_dim": 18, "attention_bias": True}
        | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        _ATTENTION,
    ),
    "ernie": Case("ernie4_5", {"head_dim": 32, "tie_word_embeddings": True}),
    "ernie-biases": Case("ernie4_5", {"head_dim": 10, "use_bias": True, "rope_theta": 500}, _ATTENTION + _MLP),
    "default-new-spelling": Case(settings={"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}),
    "linear-oldest-spelling": Case(settings={"rope_scaling": {"type": "linear", "factor": 2.5}}),
    **_both_spellings("linear", rope_type="linear", factor=4.0),
    **_both_spellings("llama3", rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_SHORT),
    **_both_spellings("yarn", rope_type="yarn", **_SHORT),
    "yarn-mscale": Case(
        settings={"rope_scaling": {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 2, **_SHORT}}
    ),
    "yarn-attention-factor": Case(
        settings={"rope_parameters": {"rope_type": "yarn", "attention_factor": 0.8, "truncate": False, **_SHORT}}
    ),
    "qwen3-moe": Case("qwen3_moe", _QWEN_MOE | {"num_experts": 11, "norm_topk_prob": True}, sparse=(0, 1, 2)),
    "qwen3-moe-unnormalised-window": Case(
        "qwen3_moe",
        _QWEN_MOE
        | _WINDOW
        | {"num_local_experts": 5, "max_window_layers": 2, "attention_bias": True}
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        _ATTENTION,
        "bfloat16",
        sparse=(1,),
    ),
    "ernie-moe": Case("ernie4_5_moe", _ERNIE_MOE | {"tie_word_embeddings": True}, sparse=(1, 2)),
    "ernie-moe-biases": Case(
        "ernie4_5_moe",
        _ERNIE_MOE | {"use_bias": True, "moe_layer_start_index": 0, "moe_layer_end_index": 1, "moe_norm_min": 0.6},
        (*_ATTENTION, *_MLP, "lm_head"),
        sparse=(0, 1),
    ),
    "ernie-moe-unshared": Case(
        "ernie4_5_moe", _ERNIE_MOE | {"moe_num_shared_experts": 0, "moe_layer_interval": 3}, sparse=(2,)
    ),
    "glm": replace(GLM.but(attention_bias=True, use_qk_norm=True, n_group=1, topk_group=1), biased=("q", "k", "v")),
    "glm-groups-unnormalised": GLM.but(norm_topk_prob=False, partial_rotary_factor=0.4),
    "deepseek": DEEPSEEK,
    "deepseek-yarn-no-q-lora": replace(
        DEEPSEEK.but(q_lora_rank=None, rope_scaling={"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, **_SHORT}),
        dtype="bfloat16",
        shards=2,
    ),
    "deepseek-biases-halves": replace(
        DEEPSEEK.but(attention_bias=True, rope_interleave=False), biased=("q_a", "kv_a", "o")
    ),
    "deepseek-block-fp8": DEEPSEEK.but(quantization_config=_FP8, **_WHOLE_BLOCKS),
    "afmoe": AFMOE.but(mup_enabled=True),
    "afmoe-biases": replace(
        AFMOE.but(attention_bias=True, num_dense_layers=2, layer_types=["full_attention", *["sliding_attention"] * 2]),
        biased=_ATTENTION,
        sparse=(2,),
    ),
    "mixtral": MixtralCase("mixtral", _MIXTRAL | {"sliding_window": 11}),
    "granite": Case("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}, _ATTENTION + _MLP),
    "granite-moe": GraniteMoeCase("granitemoe", _GRANITE | _MIXTRAL | {"tie_word_embeddings": True}, dtype="bfloat16"),
    "gpt2": Gpt2Case("gpt2", {"layer_norm_epsilon": 1e-3}),
    "gpt2-exact-gelu": Gpt2Case("gpt2", {"activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True}),
    "gemma3": Gemma3Case(
        "gemma3_text",
        _GEMMA
        | {
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 50,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        dtype="bfloat16",
    ),
    "gemma3-new-spelling": Gemma3Case(
        "gemma3_text",
        _GEMMA | {"layer_types": ["full_attention", *["sliding_attention"] * 2], "rope_parameters": _GEMMA_ROPE},
    ),
    "phi3-window": Phi3Case("phi3", {"sliding_window": 9}),
    "phi3-longrope": PHI3_LONGROPE.but(original_max_position_embeddings=64),
    "phi3-longrope-long": PHI3_LONGROPE.but(original_max_position_embeddings=32),
    "gpt-oss": GptOssCase("gpt_oss", _GPT_OSS, _ATTENTION),
    "gpt-oss-mxfp4": GptOssCase(
        "gpt_oss",
        _GPT_OSS | {"hidden_size": 96, "intermediate_size": 128, "quantization_config": {"quant_method": "mxfp4"}},
        _ATTENTION,
    ),
    "qwen3-next": Qwen3NextCase(
        "qwen3_next",
        _RECURRENT | _NEXT_MOE | {"mlp_only_layers": [0], "attention_bias": True},
        _ATTENTION,
        sparse=(1, 2),
    ),
    "qwen3.5": Qwen3NextCase("qwen3_5_text", _RECURRENT | {"rope_parameters": _MULTIMODAL_ROPE}),
    "qwen3.5-moe": Qwen3NextCase(
        "qwen3_5_moe_text",
        _RECURRENT | _NEXT_MOE | {"rope_parameters": _MULTIMODAL_ROPE, "linear_conv_kernel_dim": 2},
        sparse=(0, 1, 2),
    ),
}
# The options with which the engine computes what transformers does for a case's prompt.
CASE_OPTIONS = {"phi3-longrope-long": {"max_model_len": 256}}
MTP_CASES = {name: CASES[name].but(num_nextn_predict_layers=1) for name in ("deepseek", "glm", "ernie-moe")}
# For each family that the triton backend cannot run, one of the features that it says it lacks.
WITHOUT_TRITON_KERNELS = {"gpt2": "LayerNorm", "gemma3_text": "gelu_tanh activation", "gpt_oss": "attention sinks"}
WITHOUT_TRITON_KERNELS |= dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), "recurrent layers")
