"""Every argument of `LLM`, which is also a flag of the commands. Standard library only."""

import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from engine.config import EngineError, SpeculativeConfig, StepBudget
from engine.config.budget import DEFAULT_MAX_NUM_BATCHED_TOKENS, DEFAULT_MAX_NUM_SEQS, DEFAULT_STEP_TIMEOUT, Role
from engine.config.cache import FLOAT_DTYPES, KV_DTYPES
from engine.config.errors import check_choice, check_integer, check_number
from engine.config.quantization import QUANTIZATION_BITS


def _option(default: Any, kind: type, about: str, **limits: Any) -> Any:
    return field(default=default, metadata={"type": kind, "help": about, **limits})


def _count(default: int | None, about: str, maximum: int = 2**31 - 1) -> Any:
    return _option(default, int, about, minimum=1, maximum=maximum)


@dataclass(frozen=True, kw_only=True)
class EngineArgs:
    backend: str = _option("auto", str, "what runs the model", choices=("auto", "cpu", "paddle", "triton"))
    device: str | None = _option(None, str, "a Paddle device, such as cpu, gpu:0 or xpu")
    dtype: str = _option("auto", str, "of the weights; auto keeps them as stored", choices=("auto", *FLOAT_DTYPES))
    quantization: str | None = _option(
        None, str, "round the weights to 8-bit or 4-bit integers at load", choices=tuple(QUANTIZATION_BITS)
    )
    kv_cache_dtype: str = _option(
        "auto", str, "auto is float16, or float32 with that dtype", choices=("auto", *KV_DTYPES)
    )
    max_model_len: int | None = _count(None, "tokens of prompt and output together; by default all that fit")
    max_num_seqs: int | None = _count(None, f"sequences in one step; {DEFAULT_MAX_NUM_SEQS} by default", 2**16)
    max_num_batched_tokens: int | None = _count(
        None, f"tokens in one step; {DEFAULT_MAX_NUM_BATCHED_TOKENS} by default", 2**20
    )
    block_size: int = _count(16, "tokens in a KV page", 2**12)
    num_gpu_blocks_override: int | None = _count(None, "pages in the KV pool, on any device")
    kv_cache_memory_bytes: int | None = _count(None, "bytes in the KV pool", 2**63 - 1)
    gpu_memory_utilization: float = _option(0.9, float, "the share of an accelerator's free memory to use", maximum=1)
    enable_prefix_caching: bool = _option(True, bool, "reuse the KV of prompts that begin alike")
    tensor_parallel_size: int = _count(1, "ranks that share the model, each in a process; at most its query heads")
    enable_expert_parallel: bool = _option(False, bool, "give each rank whole experts, and not a part of each")
    distributed_executor_backend: str = _option("mp", str, "mp keeps the ranks on this host", choices=("mp", "ray"))
    step_timeout: float = _option(
        DEFAULT_STEP_TIMEOUT,
        float,
        f"seconds until a step counts as hung; {DEFAULT_STEP_TIMEOUT} by default",
        maximum=math.inf,
    )
    speculative_config: Mapping[str, Any] | None = _option(None, Mapping, 'how to draft, such as {"method": "ngram"}')
    threads: int | None = _count(None, "of each rank of the cpu backend; by default its share of the cores", 1024)
    skip_tokenizer_init: bool = _option(False, bool, "take and give token ids only")
    seed: int | None = _option(None, int, "seeds the requests that have no seed", minimum=0, maximum=2**64 - 1)
    revision: str | None = _option(None, str, "the branch, tag or commit of a hub model")
    role: Role = "mixed"  # no argument: only a server can be half of a split

    @classmethod
    def arguments(cls) -> list[Field[Any]]:
        return [option for option in fields(cls) if option.metadata]

    @classmethod
    def from_dict(cls, arguments: Mapping[str, Any], role: Role = "mixed") -> "EngineArgs":
        names = [option.name for option in cls.arguments()]
        for name in arguments.keys() - names:
            hint = ", ".join(get_close_matches(name, names, 1) or names)
            raise EngineError(f"{name} is not an argument of LLM; did you mean {hint}?")
        return cls(**arguments, role=role)

    def __post_init__(self) -> None:
        for option in self.arguments():
            if vars(self)[option.name] is not option.default:
                _check(option.name, vars(self)[option.name], option.metadata)
        if self.speculative_config is not None:
            SpeculativeConfig.from_dict(self.speculative_config)
        if self.quantization and self.dtype == "float32":
            raise EngineError(f'dtype="float32" keeps the weights in fp32, so it excludes {self.quantization}')
        if self.num_gpu_blocks_override and self.kv_cache_memory_bytes:
            raise EngineError("num_gpu_blocks_override and kv_cache_memory_bytes both size the KV pool; give one")

    @property
    def kv_dtype(self) -> str:
        if self.kv_cache_dtype != "auto":
            return self.kv_cache_dtype
        return "float32" if self.dtype == "float32" else "float16"

    @property
    def speculation(self) -> SpeculativeConfig | None:
        return None if self.speculative_config is None else SpeculativeConfig.from_dict(self.speculative_config)

    @property
    def uses_mtp(self) -> bool:
        return self.speculation is not None and self.speculation.method == "mtp"

    @property
    def budget(self) -> StepBudget:
        drafts = self.speculation.num_speculative_tokens if self.speculation else 0
        return StepBudget.with_defaults(self.max_num_seqs, self.max_num_batched_tokens, drafts, self.role)


def _check(name: str, value: object, about: Mapping[str, Any]) -> None:
    if "choices" in about:
        check_choice(name, value, about["choices"])
    elif about["type"] is int:
        check_integer(name, value, about["minimum"], about["maximum"])
    elif about["type"] is float:
        check_number(name, value, 0, about["maximum"], exclusive_minimum=True)
    elif not isinstance(value, about["type"]):
        raise EngineError(f"{name} is {value!r}; expected a {about['kind'].__name__}")
