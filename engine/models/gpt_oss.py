"""gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases and a clamped SwiGLU."""

from engine.config import Activation, DimShard, JsonConfig, LayerConfig, ModelConfig
from engine.models import mixtral
from engine.models.family import Family
from engine.models.layers import EMBEDDING, lm_head, o_proj, qkv_proj
from engine.models.rope import read_rope
from engine.models.standard_config import read_attention, read_head_dim, read_model, read_periodic_windows
from engine.program.ops import Tensor, Value
from engine.program.recorder import ExpertLayout, ExpertWeights, Recorder

DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
}


def parse_config(config: JsonConfig) -> ModelConfig:
    moe = mixtral.parse_moe(config)
    layers = [LayerConfig(read_attention(config, window), 0, moe) for window in read_periodic_windows(config, 2)]
    return read_model(config, layers, read_rope(config, read_head_dim(config)))


def forward(net: Recorder, config: JsonConfig) -> Value:
    x = net.embed(EMBEDDING)
    rope_table = net.rope_table(net.model.rope)
    for layer in range(net.model.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        x = attention(net, config, layer, prefix, x, rope_table)
        if layer == net.model.num_hidden_layers - 1:
            x = net.select_logit_rows(x)
        x = mlp(net, config, layer, prefix, x)
    return lm_head(net, x, norm=net.norm("model.norm"))


def attention(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value, rope_table: Value) -> Value:
    module, bias = f"{prefix}.self_attn", config.flag("attention_bias")
    qkv = qkv_proj(net, layer, module, x, norm=net.norm(f"{prefix}.input_layernorm"), bias=bias)
    heads = net.attention(layer, qkv, rope_table, sinks=net.tensor(f"{module}.sinks", net.plan.head_rows(layer, 1)))
    return o_proj(net, layer, module, heads, bias=bias, residual=x)


def mlp(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value) -> Value:
    norm = net.norm(f"{prefix}.post_attention_layernorm")
    routes = net.route(layer, x, f"{prefix}.mlp.router", norm=norm, bias=True)
    layout = _expert_layout(net, config, layer, f"{prefix}.mlp.experts")
    activation = Activation("clamped_swiglu", config.number("swiglu_alpha"), config.number("swiglu_limit"))
    return net.all_reduce(net.experts(layer, x, routes, layout, norm=norm, residual=x, activation=activation))


def _expert_layout(net: Recorder, config: JsonConfig, layer: int, module: str) -> ExpertLayout:
    """The experts are stacked, and the outputs of an expert's gate and up projection alternate.

    MXFP4 matrices are [outputs, inputs], but transformers saves dequantised ones as [inputs, outputs].
    """
    moe, hidden = net.plan.moe(layer), DimShard.unsharded(net.model.hidden_size)
    transposed = config.section("quantization_config").values.get("quant_method") != "mxfp4"

    def declare(expert: int, columns: DimShard) -> ExpertWeights:
        stack = DimShard(range(expert, expert + 1), moe.experts)

        def matrix(name: str, outputs: DimShard, inputs: DimShard) -> Tensor:
            shape = (inputs, outputs) if transposed else (outputs, inputs)
            return net.tensor(f"{module}.{name}", *shape, stack=stack, transposed=transposed)

        def bias(name: str, outputs: DimShard) -> Tensor:
            return net.tensor(f"{module}.{name}_bias", outputs, stack=stack)

        gate_rows, up_rows = (columns.within(first_row, 2 * moe.size, step=2) for first_row in (0, 1))
        return ExpertWeights(
            gate=matrix("gate_up_proj", gate_rows, hidden),
            up=matrix("gate_up_proj", up_rows, hidden),
            down=matrix("down_proj", hidden, columns),
            biases=(bias("gate_up_proj", gate_rows), bias("gate_up_proj", up_rows), bias("down_proj", hidden)),
        )

    return declare


FAMILY = Family(
    model_type="gpt_oss",
    architectures=("GptOssForCausalLM",),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
)
