"""GPT-2: learned positions, LayerNorm and a GELU MLP. Its projections are stored as [inputs, outputs]."""

from engine.config import DimShard, HeadAttention, JsonConfig, LayerConfig, ModelConfig
from engine.config.model import MAX_HEADS, MAX_LAYERS
from engine.config.rope import NO_ROPE
from engine.models.family import Family
from engine.models.layers import fused_qkv_rows
from engine.models.standard_config import read_activation, read_even_head_dim
from engine.program.ops import Value
from engine.program.recorder import Recorder
from engine.program.weights import TensorNames

DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}


def parse_config(config: JsonConfig) -> ModelConfig:
    hidden_size, heads = config.integer("n_embd"), config.integer("n_head", maximum=MAX_HEADS)
    head_dim = read_even_head_dim(config, "n_embd", "n_head")
    layers = []
    for layer in range(config.integer("n_layer", maximum=MAX_LAYERS)):
        scale = head_dim**-0.5 if config.flag("scale_attn_weights") else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx"):
            scale /= layer + 1
        layers.append(
            LayerConfig(HeadAttention(heads, heads, head_dim, scale), config.integer("n_inner", 4 * hidden_size))
        )
    return ModelConfig(
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        layers=tuple(layers),
        max_positions=config.integer("n_positions"),
        rope=NO_ROPE,
        norm_eps=config.number("layer_norm_epsilon"),
        tied_embeddings=config.flag("tie_word_embeddings"),
    )


def forward(net: Recorder, config: JsonConfig) -> Value:
    x = net.add_position_embedding(net.embed("wte"), "wpe", net.model.max_positions)
    for layer in range(net.model.num_hidden_layers):
        x = attention(net, layer, f"h.{layer}", x)
        if layer == net.model.num_hidden_layers - 1:
            x = net.select_logit_rows(x)
        x = mlp(net, config, layer, f"h.{layer}", x)
    x = net.layer_norm(x, "ln_f")
    if net.model.pooling:
        return x
    return net.logits(x, "wte" if net.model.tied_embeddings else "lm_head", norm=None)


def attention(net: Recorder, layer: int, prefix: str, x: Value) -> Value:
    module = f"{prefix}.attn.c_attn"
    projections = [(module, rows) for rows in fused_qkv_rows(net, layer)]
    qkv = net.linear(net.layer_norm(x, f"{prefix}.ln_1"), projections, biased=[module], transposed=True)
    heads = net.attention(layer, qkv, rope_table=None)
    columns = net.plan.head_rows(layer, net.plan.head_attention(layer).head_dim)
    return _output_projection(net, f"{prefix}.attn.c_proj", heads, columns, residual=x)


def mlp(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value) -> Value:
    module, columns = f"{prefix}.mlp.c_fc", net.plan.mlp_columns(layer)
    activation = read_activation(config, "activation_function")
    normed = net.layer_norm(x, f"{prefix}.ln_2")
    hidden = net.linear(normed, {module: columns}, biased=[module], activation=activation, transposed=True)
    return _output_projection(net, f"{prefix}.mlp.c_proj", hidden, columns, residual=x)


def _output_projection(net: Recorder, module: str, x: Value, columns: DimShard, residual: Value) -> Value:
    return net.all_reduce(net.row_parallel_linear(x, module, columns, bias=True, residual=residual, transposed=True))


FAMILY = Family(
    model_type="gpt2",
    architectures=("GPT2LMHeadModel",),
    parse_config=parse_config,
    forward=forward,
    defaults=DEFAULTS,
    extra_keys=("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn"),
    # Old checkpoints store the causal mask as a tensor.
    tensor_names=TensorNames(renames=((r"^transformer\.", ""),), unused=(r"\.attn\.(masked_)?bias$",)),
)
