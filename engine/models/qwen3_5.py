"""Qwen3.5's language model, dense or with experts. It is Qwen3-Next with other layouts of its tensors."""

from dataclasses import replace

from engine.config import JsonConfig, ModelConfig
from engine.models import qwen3_next
from engine.models.expert_layouts import separate_experts, stacked_experts
from engine.models.family import DECODER_NAMES, Family
from engine.models.qwen3_next import Projections
from engine.program.ops import Value
from engine.program.recorder import ExpertLayout, Recorder
from engine.program.weights import TensorNames

# Multimodal RoPE gives a token three positions. For text all three are equal, which is ordinary RoPE.
_MULTIMODAL_ROPE_KEYS = ("mrope_section", "mrope_interleaved")


def parse_config(config: JsonConfig) -> ModelConfig:
    values = dict(config.values)
    for section in "rope_parameters", "rope_scaling":
        if section in config:
            values[section] = {**config.section(section).values, **dict.fromkeys(_MULTIMODAL_ROPE_KEYS)}
    return qwen3_next.parse_config(JsonConfig(values, config.source))


def forward(net: Recorder, config: JsonConfig) -> Value:
    return qwen3_next.forward(net, config, _recurrent_layout, _expert_layout)


def _recurrent_layout(net: Recorder, layer: int, module: str) -> tuple[Projections, Projections]:
    spec = net.plan.linear_attention(layer)
    value_heads = net.plan.head_rows(layer, spec.values_per_key)
    qkv = [(f"{module}.in_proj_qkv", rows) for rows in net.plan.recurrent_qkv(layer)]
    z = f"{module}.in_proj_z", value_heads.scaled_by(spec.value_dim)
    return [*qkv, z], [(f"{module}.in_proj_b", value_heads), (f"{module}.in_proj_a", value_heads)]


def _expert_layout(net: Recorder, config: JsonConfig, layer: int, module: str) -> ExpertLayout:
    """The original checkpoints stack the experts, but quantisers work on each one separately."""
    if "quantization_config" in config:
        return separate_experts(net, module)
    return stacked_experts(net, layer, f"{module}.gate_up_proj", f"{module}.down_proj")


FAMILY = Family(
    model_type="qwen3_5_text",
    architectures=("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"),
    parse_config=parse_config,
    forward=forward,
    defaults={**qwen3_next.DEFAULTS, "num_key_value_heads": 4, "num_experts": 0},
    extra_keys=qwen3_next.EXTRA_KEYS,
    tensor_names=TensorNames(
        renames=((r"^model\.language_model\.", "model."), *DECODER_NAMES.renames),
        unused=(r"^mtp\.", r"^model\.visual\."),
    ),
)
MOE_FAMILY = replace(
    FAMILY,
    model_type="qwen3_5_moe_text",
    architectures=("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
    defaults={**qwen3_next.DEFAULTS, "num_experts": 256, "num_experts_per_tok": 8},
)
