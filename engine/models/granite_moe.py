"""Granite MoE: Granite with Mixtral's routing. Two tensors hold all of a layer's experts."""

from engine.config import JsonConfig, ModelConfig
from engine.models import granite, mixtral
from engine.models.expert_layouts import stacked_experts
from engine.models.family import Family
from engine.program.ops import Value
from engine.program.recorder import Recorder

DEFAULTS = {**granite.DEFAULTS, "num_local_experts": 8, "num_experts_per_tok": 2}


def parse_config(config: JsonConfig) -> ModelConfig:
    return granite.parse_config(config, mixtral.parse_moe(config))


def forward(net: Recorder, config: JsonConfig) -> Value:
    return granite.forward(net, config, mlp)


def mlp(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value) -> Value:
    module = f"{prefix}.block_sparse_moe"
    norm = net.norm(f"{prefix}.post_attention_layernorm")
    routes = net.route(layer, x, f"{module}.router.layer", norm=norm)
    layout = stacked_experts(net, layer, f"{module}.input_linear.weight", f"{module}.output_linear.weight")
    return net.all_reduce(net.experts(layer, x, routes, layout, norm=norm, residual=x))


FAMILY = Family(
    model_type="granitemoe",
    architectures=("GraniteMoeForCausalLM",),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
    extra_keys=granite.EXTRA_KEYS,
)
