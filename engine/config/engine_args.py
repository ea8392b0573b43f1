"""The engine's options. Each is an argument of `LLM` and a flag of the commands, and its `--help` text is here."""

import math
import os
import re
from argparse import _ActionsContainer
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from difflib import get_close_matches
from typing import Any, TypeVar

from engine.config import EngineError, SpeculativeConfig, StepBudget
from engine.config.budget import DEFAULT_MAX_NUM_BATCHED_TOKENS, DEFAULT_MAX_NUM_SEQS, DEFAULT_STEP_TIMEOUT, Role
from engine.config.cache import FLOAT_DTYPES, KV_DTYPES
from engine.config.errors import check_choice, check_integer, check_number
from engine.config.flags import add_option_flags
from engine.config.quantization import QUANTIZATION_BITS
from engine.config.vision import DEFAULT_MAX_IMAGES
from engine.config.vllm_options import NO_OP_OPTIONS, expand_shorthands, no_op_problem, resolve_alias

ParserType = TypeVar("ParserType", bound=_ActionsContainer)

_HOST_NAME = re.compile(r"[\w.-]{1,253}", re.ASCII)


def _option(default: Any, value_type: type, help_text: str, **limits: Any) -> Any:
    """Declares an option. `limits` are `choices`, `minimum` and `maximum`. A float option must also be above zero."""
    return field(default=default, metadata={"type": value_type, "help": help_text, **limits})


def _positive_integer(default: int | None, help_text: str, maximum: int = 2**31 - 1) -> Any:
    return _option(default, int, help_text, minimum=1, maximum=maximum)


@dataclass(frozen=True, kw_only=True)
class EngineArgs:
    """The options of one engine, with vLLM's names. Creating an instance checks every value."""

    backend: str = _option(
        "auto",
        str,
        "the backend that runs the model; auto takes triton for an NVIDIA GPU, and cpu without an accelerator",
        choices=("auto", "cpu", "paddle", "triton"),
    )
    device: str | None = _option(None, str, "the device to run on, such as cpu, gpu:0 or xpu")
    dtype: str = _option(
        "auto", str, "the dtype of the weights; auto keeps the checkpoint's", choices=("auto", *FLOAT_DTYPES)
    )
    quantization: str | None = _option(
        None,
        str,
        "round the weights to 8-bit (wint8) or 4-bit (wint4) integers while loading them",
        choices=tuple(QUANTIZATION_BITS),
    )
    enable_weight_cache: bool = _option(
        True, bool, "keep the cpu backend's quantised weights on disk, so that the next start is faster"
    )
    enable_int8_attention: bool = _option(
        False,
        bool,
        "compute the cpu backend's attention to distant tokens in int8, which is faster for long prompts "
        "but can be slower for decoding",
    )
    kv_cache_dtype: str = _option(
        "auto",
        str,
        "the dtype of the KV cache; auto is float16, or float32 with --dtype float32",
        choices=("auto", *KV_DTYPES),
    )
    max_model_len: int | None = _positive_integer(
        None, "the most tokens of prompt and output together; by default the model's limit, or as many as fit"
    )
    max_num_seqs: int | None = _positive_integer(
        None, f"the most sequences in one step; {DEFAULT_MAX_NUM_SEQS} by default", 2**16
    )
    max_num_batched_tokens: int | None = _positive_integer(
        None,
        f"the most tokens in one step; by default {DEFAULT_MAX_NUM_BATCHED_TOKENS}, "
        "and on a CPU fewer while any sequence is decoding",
        2**20,
    )
    block_size: int = _positive_integer(16, "the number of tokens in a page (block) of the KV cache", 2**12)
    num_gpu_blocks_override: int | None = _positive_integer(None, "the size of the KV cache in pages, on any device")
    kv_cache_memory_bytes: int | None = _positive_integer(None, "the size of the KV cache in bytes", 2**63 - 1)
    gpu_memory_utilization: float = _option(
        0.9, float, "the fraction of an accelerator's free memory that the engine may use", maximum=1
    )
    enable_prefix_caching: bool = _option(True, bool, "reuse the KV cache between prompts that have a common prefix")
    tensor_parallel_size: int = _positive_integer(
        1, "the number of ranks (processes) to shard the model over; at most its number of query heads"
    )
    enable_expert_parallel: bool = _option(False, bool, "give each rank whole experts, instead of a part of each one")
    distributed_executor_backend: str = _option(
        "mp", str, "mp starts the ranks on this host, and ray places them on a Ray cluster", choices=("mp", "ray")
    )
    step_timeout: float = _option(
        DEFAULT_STEP_TIMEOUT,
        float,
        f"the seconds after which a step counts as hung; {DEFAULT_STEP_TIMEOUT} by default",
        maximum=math.inf,
    )
    speculative_config: Mapping[str, Any] | None = _option(
        None, Mapping, 'the settings of speculative decoding, such as {"method": "ngram"}'
    )
    threads: int | None = _positive_integer(
        None, "the threads of each rank of the cpu backend; by default the ranks share the physical cores", 1024
    )
    skip_tokenizer_init: bool = _option(False, bool, "load no tokenizer, so that prompts and outputs are token ids")
    seed: int | None = _option(
        None, int, "the random seed for requests that have no seed of their own", minimum=0, maximum=2**64 - 1
    )
    revision: str | None = _option(None, str, "the branch, tag or commit of a model on the Hugging Face hub")
    hf_overrides: Mapping[str, Any] | None = _option(None, Mapping, "settings that replace those in config.json")
    generation_config: str = _option(
        "auto",
        str,
        "where the default sampling parameters come from: auto is the checkpoint's generation_config.json, "
        "vllm is none, and any other value is a folder that has such a file",
    )
    override_generation_config: Mapping[str, Any] | None = _option(
        None, Mapping, 'default sampling parameters that replace those, such as {"temperature": 0.5}'
    )
    scheduling_policy: str = _option(
        "fcfs",
        str,
        "fcfs serves requests in order of arrival; priority lets a request give its priority",
        choices=("fcfs", "priority"),
    )
    enable_lora: bool = _option(False, bool, "let requests run with LoRA adapters")
    limit_mm_per_prompt: Mapping[str, Any] | None = _option(
        None,
        Mapping,
        f'the most images in one request; {{"image": {DEFAULT_MAX_IMAGES}}} by default, and 0 loads no vision tower',
    )
    allowed_media_domains: Sequence[str] | None = _option(
        None, list, "the host names from which images may be fetched; by default none are fetched"
    )
    allowed_local_media_path: str | None = _option(
        None, str, "the folder within which file: URLs may name images; by default no file is read"
    )
    role: Role = "mixed"  # not an argument of LLM, because only a server can be a prefill node or a decode node

    @classmethod
    def arguments(cls) -> list[Field[Any]]:
        """Returns the fields that a user can set."""
        return [option for option in fields(cls) if option.metadata]

    @classmethod
    def accepted_names(cls) -> list[str]:
        """Returns the names that `from_dict` takes: the options, and vLLM's arguments that are accepted beside them."""
        return [*(option.name for option in cls.arguments()), "language_model_only", "rope_scaling", *NO_OP_OPTIONS]

    @classmethod
    def add_cli_args(cls, parser: ParserType) -> ParserType:
        """Adds --model and a flag for each option to a parser or a group, for `LLM(**vars(parser.parse_args()))`."""
        parser.add_argument("--model", help="a model's name on Hugging Face, or a checkpoint's folder")
        add_option_flags(parser, cls.arguments())
        return parser

    @classmethod
    def from_dict(cls, arguments: Mapping[str, Any], role: Role = "mixed") -> "EngineArgs":
        """Creates the options from a user's keyword arguments. One error names every argument that is refused."""
        problems = cls.find_problems(arguments)
        if problems:
            raise EngineError("\n".join(problems))
        values = {}
        for name, value in expand_shorthands(arguments).items():
            if name not in NO_OP_OPTIONS:
                values[name] = resolve_alias(name, value)
        return cls(**values, role=role)

    @classmethod
    def find_problems(cls, arguments: Mapping[str, Any]) -> list[str]:
        """Returns a message for each argument whose name or value is refused."""
        options = {option.name: option for option in cls.arguments()}
        problems = []
        for name, value in expand_shorthands(arguments).items():
            if name in options:
                try:
                    _check_option(options[name], resolve_alias(name, value))
                except EngineError as error:
                    problems.append(str(error))
            elif name not in NO_OP_OPTIONS:
                suggestions = get_close_matches(name, options, 1) or options
                problems.append(f"{name} is not an argument of LLM; did you mean {', '.join(suggestions)}?")
            elif problem := no_op_problem(name, value):
                problems.append(problem)
        return problems

    def __post_init__(self) -> None:
        for option in self.arguments():
            _check_option(option, getattr(self, option.name))
        if self.speculative_config is not None:
            SpeculativeConfig.from_dict(self.speculative_config)
        if self.quantization and self.dtype == "float32":
            raise EngineError(
                f'dtype="float32" keeps the weights in fp32, so it excludes {self.quantization}; '
                "leave out either dtype or quantization"
            )
        if self.num_gpu_blocks_override and self.kv_cache_memory_bytes:
            raise EngineError("num_gpu_blocks_override and kv_cache_memory_bytes both size the KV pool; give one")
        for modality, limit in (self.limit_mm_per_prompt or {}).items():
            check_choice("a key of limit_mm_per_prompt", modality, ("image", "video", "audio"))
            check_integer(f"limit_mm_per_prompt's {modality}", limit, 0)
        for domain in self.allowed_media_domains or ():
            if not isinstance(domain, str) or not _HOST_NAME.fullmatch(domain):
                raise EngineError(f"allowed_media_domains has {domain!r:.80}; expected host names, such as example.com")
        if self.allowed_local_media_path is not None and not os.path.isdir(self.allowed_local_media_path):  # noqa: PTH112
            raise EngineError(f"allowed_local_media_path is {self.allowed_local_media_path!r}, which is not a folder")

    def for_encoder(self, max_positions: int) -> "EngineArgs":
        """Returns the options for a model that computes each prompt whole, in one step, and can reuse no prefix."""
        length = min(self.max_model_len or max_positions, max_positions)
        step_tokens = self.max_num_batched_tokens or max(self.budget.max_step_tokens, length)
        if step_tokens < length:
            raise EngineError(
                f"max_num_batched_tokens is {step_tokens}, but this model computes a prompt of up to {length} tokens "
                f"in one step; raise it to {length}, or lower max_model_len"
            )
        return replace(self, max_num_batched_tokens=step_tokens, enable_prefix_caching=False)

    @property
    def max_images(self) -> int:
        return int((self.limit_mm_per_prompt or {}).get("image", DEFAULT_MAX_IMAGES))

    @property
    def kv_dtype(self) -> str:
        """The value of `kv_cache_dtype`, with "auto" resolved."""
        if self.kv_cache_dtype != "auto":
            return self.kv_cache_dtype
        return "float32" if self.dtype == "float32" else "float16"

    @property
    def speculation(self) -> SpeculativeConfig | None:
        """The parsed `speculative_config`, or None without speculative decoding."""
        if self.speculative_config is None:
            return None
        return SpeculativeConfig.from_dict(self.speculative_config)

    @property
    def uses_mtp(self) -> bool:
        return self.speculation is not None and self.speculation.method == "mtp"

    @property
    def budget(self) -> StepBudget:
        num_drafts = self.speculation.num_speculative_tokens if self.speculation else 0
        return StepBudget.with_defaults(self.max_num_seqs, self.max_num_batched_tokens, num_drafts, self.role)


def _check_option(option: Field[Any], value: object) -> None:
    if value is option.default:
        return
    name, metadata = option.name, option.metadata
    value_type = metadata["type"]
    if "choices" in metadata:
        check_choice(name, value, metadata["choices"])
    elif value_type is int:
        check_integer(name, value, metadata["minimum"], metadata["maximum"])
    elif value_type is float:
        check_number(name, value, 0, metadata["maximum"], exclusive_minimum=True)
    elif not isinstance(value, value_type):
        raise EngineError(f"{name} is {value!r}; expected a {value_type.__name__}")
