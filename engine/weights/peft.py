"""Reads a LoRA adapter in PEFT's format, and refuses one of which any part would be ignored."""

import math
import re

import numpy as np
from numpy.typing import NDArray

from engine.config import EngineError, JsonConfig
from engine.config.errors import check_choice
from engine.program.lora import LoraAdapter, LoraFactors, adapted_ops, output_and_input_shards
from engine.program.ops import Program
from engine.program.weights import TensorNames, widen
from engine.weights.checkpoint import Checkpoint
from engine.weights.safetensors_files import FLOAT_DTYPES, StoredTensor, read_header

_CONFIG_FILE, _WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_FACTOR_NAME = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
# The keys that are read here, that only affect training, or whose effect shows in the names of the tensors.
_UNDERSTOOD_KEYS = (
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "init_lora_weights"),
    *("task_type", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
)
# The other initialisations, such as PiSSA and LoftQ, change the base model's weights too.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def read_adapter(path: str, program: Program, names: TensorNames) -> LoraAdapter:
    """`path` is a folder or a name on the hub. `program` is that of the unsharded model."""
    checkpoint = Checkpoint(path, first_file=_CONFIG_FILE)
    config = JsonConfig(checkpoint.config(_CONFIG_FILE, required=True).values, f"{_CONFIG_FILE} of {path}")
    _check_config(config)
    weights_file = checkpoint.find(_WEIGHTS_FILE)
    if weights_file is None:
        checkpoint.forget_missing_files()
        raise EngineError(f"{path} has no {_WEIGHTS_FILE}; pickled weights (.bin) can run code and are never loaded")

    stored_by_module: dict[str, dict[str, StoredTensor]] = {}
    for name, stored in read_header(weights_file).items():
        match = _FACTOR_NAME.fullmatch(name)
        if not match:
            raise EngineError(
                f"the adapter {path} has the tensor {name}, but the engine applies only lora_A and lora_B"
            )
        stored_by_module.setdefault(match["module"], {})[match["factor"]] = stored
    if not stored_by_module:
        raise EngineError(f"the adapter {path} has no tensors")

    adaptable = {part.name: part for op in adapted_ops(program) for part in op.matrix.parts}
    adapter = {}
    for module, stored_factors in stored_by_module.items():
        target = adaptable.get(names.rename(f"{module}.weight"))
        if target is None:
            raise EngineError(
                f"the adapter {path} targets {module}, which this model either lacks or cannot adapt; embeddings, the "
                "head, routed experts and MLA's kv_b_proj cannot be adapted, so merge such an adapter into the model"
            )
        outputs, inputs = output_and_input_shards(target)
        rank = _setting_for(module, config, "r", "rank_pattern")
        down = _read_factor(stored_factors, module, "A", (int(rank), inputs.full_size))
        up = _read_factor(stored_factors, module, "B", (outputs.full_size, int(rank)))
        alpha = _setting_for(module, config, "lora_alpha", "alpha_pattern")
        adapter[target.name] = LoraFactors(
            down, up * np.float32(alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank))
        )
    return adapter


def _check_config(config: JsonConfig) -> None:
    check_choice(config.name("peft_type"), config.text("peft_type"), ["LORA"])
    check_choice(config.name("bias"), config.text("bias", "none"), ["none"])
    check_choice(config.name("init_lora_weights"), config.values.get("init_lora_weights", True), _PLAIN_INITIALISATIONS)
    for key, value in config.values.items():
        if value and key not in _UNDERSTOOD_KEYS:
            raise EngineError(
                f"{config.name(key)} is {value!r:.80}, which the engine does not implement; "
                "merge this adapter into the model with PEFT's merge_and_unload"
            )


def _setting_for(module: str, config: JsonConfig, key: str, patterns_key: str) -> float:
    """Returns a module's rank or alpha. As in PEFT, the first pattern that matches the end of its name decides."""
    patterns = config.section(patterns_key)
    for pattern in patterns.values:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return patterns.number(pattern)
        except re.error as error:
            raise EngineError(f"{patterns.name(pattern)} is not a regular expression: {error}") from None
    return config.number(key, 8)


def _read_factor(
    stored_factors: dict[str, StoredTensor], module: str, factor: str, shape: tuple[int, int]
) -> NDArray[np.float32]:
    name = f"{module}.lora_{factor}"
    if factor not in stored_factors:
        raise EngineError(f"the adapter lacks {name}")
    stored = stored_factors[factor]
    if stored.shape != shape or 0 in shape or stored.dtype not in FLOAT_DTYPES:
        raise EngineError(
            f"{stored.path}: {name} is {stored.dtype} of shape {stored.shape}, but this model and the adapter's config "
            f"call for floats of shape {shape}; the adapter may be for another model"
        )
    values = widen(stored.read_all())
    if not np.isfinite(values).all():
        raise EngineError(f"{stored.path}: {name} has values that are not finite")
    return values
