"""vLLM's engine arguments that are not options of this engine, and vLLM's other spellings of values.

An argument is accepted without effect only with values that cannot change a result. docs/vllm.md lists them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class NoOpOption(NamedTuple):
    value_type: type
    values: tuple[object, ...] | None = None  # the values that are accepted; None accepts any
    advice: str = ""  # what to do about any other value


_SAFETENSORS_ADVICE = "the engine reads Hugging Face's files, so leave it out"
_FROM_CHECKPOINT_ADVICE = "the checkpoint decides what the model can do, so leave it out"

NO_OP_OPTIONS = {
    "trust_remote_code": NoOpOption(bool),  # a checkpoint's code is never run
    # These only tune vLLM's speed, memory or log.
    "async_scheduling": NoOpOption(bool),
    "attention_backend": NoOpOption(str),
    "compilation_config": NoOpOption(str),
    "disable_custom_all_reduce": NoOpOption(bool),
    "disable_log_stats": NoOpOption(bool),
    "enable_chunked_prefill": NoOpOption(bool),
    "enforce_eager": NoOpOption(bool),
    "guided_decoding_backend": NoOpOption(str),
    "max_cpu_loras": NoOpOption(int),
    "max_cudagraph_capture_size": NoOpOption(int),
    "max_lora_rank": NoOpOption(int),
    "max_loras": NoOpOption(int),
    "max_seq_len_to_capture": NoOpOption(int),
    "mm_encoder_tp_mode": NoOpOption(str),
    "mm_processor_cache_gb": NoOpOption(float),
    "mm_processor_cache_type": NoOpOption(str),
    "stream_interval": NoOpOption(int),
    "swap_space": NoOpOption(float),
    "use_tqdm_on_load": NoOpOption(bool),
    # These are accepted with the values that describe what this engine does.
    "config_format": NoOpOption(str, ("auto", "hf"), _SAFETENSORS_ADVICE),
    "cpu_offload_gb": NoOpOption(float, (0,), "use quantization or tensor_parallel_size to make the model fit"),
    "data_parallel_size": NoOpOption(int, (1,), "start several servers, and put `engine route` in front of them"),
    "load_format": NoOpOption(str, ("auto", "safetensors"), _SAFETENSORS_ADVICE),
    "pipeline_parallel_size": NoOpOption(int, (1,), "use tensor_parallel_size, which works across hosts too"),
    "runner": NoOpOption(str, ("auto", "generate", "pooling"), _FROM_CHECKPOINT_ADVICE),
    "task": NoOpOption(str, ("auto", "generate", "embed", "score"), _FROM_CHECKPOINT_ADVICE),
    "tokenizer_mode": NoOpOption(str, ("auto", "hf"), _SAFETENSORS_ADVICE),
}

# For each option, vLLM's spellings of some values, and the values that they stand for here.
VALUE_ALIASES: dict[str, dict[object, object]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "max_model_len": {"auto": None, -1: None},
    "distributed_executor_backend": {"uni": "mp"},
}


def resolve_alias(name: str, value: object) -> Any:
    """Returns the value that one of vLLM's spellings stands for. Any other value is returned as it is."""
    if isinstance(value, str | int):
        return VALUE_ALIASES.get(name, {}).get(value, value)
    return value


def no_op_problem(name: str, value: object) -> str | None:
    """Returns why one of NO_OP_OPTIONS is refused with this value, or None if it is accepted."""
    option = NO_OP_OPTIONS[name]
    if option.values is None or value in option.values:
        return None
    return f"{name} is {value!r:.80}, but only {' or '.join(map(repr, option.values))} is supported; {option.advice}"


def expand_shorthands(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces `language_model_only` and `rope_scaling`, which model cards use, by the options that they stand for."""
    merged = dict(arguments)
    if merged.pop("language_model_only", False):
        merged["limit_mm_per_prompt"] = {"image": 0}
    rope_scaling = merged.pop("rope_scaling", None)
    overrides = merged.get("hf_overrides") or {}
    if rope_scaling is not None and isinstance(overrides, Mapping):
        merged["hf_overrides"] = {**overrides, "rope_scaling": rope_scaling}
    return merged
