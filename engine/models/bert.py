"""BERT and XLM-RoBERTa, as embedding models and as rerankers. A LayerNorm follows each residual addition."""

from dataclasses import replace
from functools import partial
from typing import Literal

from engine.config import Activation, JsonConfig, ModelConfig
from engine.config.rope import NO_ROPE
from engine.models.encoder_layers import encoder_attention, plain_mlp, read_encoder_layers
from engine.models.family import Family
from engine.models.pooling import with_pooling
from engine.models.standard_config import read_activation, require_value
from engine.program.ops import Value
from engine.program.recorder import Recorder
from engine.program.weights import TensorNames

DEFAULTS = {"max_position_embeddings": 512, "type_vocab_size": 2, "hidden_act": "gelu", "layer_norm_eps": 1e-12}
_POOLING_OPS: dict[str, Literal["first", "mean", "max"]] = {"cls": "first", "mean": "mean", "max": "max"}


def parse_config(config: JsonConfig, *, is_roberta: bool) -> ModelConfig:
    require_value(config, "position_embedding_type", "absolute")
    require_value(config, "is_decoder", False)
    first_position = _first_position(config, is_roberta)
    model = ModelConfig(
        vocab_size=config.integer("vocab_size"),
        hidden_size=config.integer("hidden_size"),
        layers=read_encoder_layers(config),
        max_positions=config.integer("max_position_embeddings", minimum=first_position + 1) - first_position,
        rope=NO_ROPE,
        norm_eps=config.number("layer_norm_eps"),
        tied_embeddings=False,
    )
    return with_pooling(model, config, default_mode="mean")


def _first_position(config: JsonConfig, is_roberta: bool) -> int:
    """Returns the row of the position embedding at which a text starts."""
    return config.integer("pad_token_id", 1, minimum=0) + 1 if is_roberta else 0


def forward(net: Recorder, config: JsonConfig, *, is_roberta: bool) -> Value:
    x = net.embed("embeddings.word_embeddings")
    x = net.add_segment_embedding(x, "embeddings.token_type_embeddings", config.integer("type_vocab_size"))
    num_positions, first_position = config.integer("max_position_embeddings"), _first_position(config, is_roberta)
    x = net.add_position_embedding(x, "embeddings.position_embeddings", num_positions, first_position)
    x = net.layer_norm(x, "embeddings.LayerNorm")
    for layer in range(net.model.num_hidden_layers):
        x = block(net, config, layer, f"encoder.layer.{layer}", x)

    pooling = net.model.pooling
    assert pooling, "parse_config gives every encoder one"
    x = net.select_logit_rows(x) if pooling.mode == "lasttoken" else net.pool(x, _POOLING_OPS[pooling.mode])
    if pooling.task == "embed":
        return x
    dense, output = ("classifier.dense", "classifier.out_proj") if is_roberta else ("pooler.dense", "classifier")
    x = net.linear(x, {dense: x.width}, biased=[dense], activation=Activation("tanh"), exact=True)
    return net.linear(x, {output: 1}, biased=[output], exact=True)


def block(net: Recorder, config: JsonConfig, layer: int, prefix: str, x: Value) -> Value:
    qkv_names = "self.query", "self.key", "self.value"
    x = encoder_attention(
        net, layer, f"{prefix}.attention", x, qkv_names=qkv_names, output_name="output.dense", residual=x
    )
    x = net.layer_norm(x, f"{prefix}.attention.output.LayerNorm")
    up, down = f"{prefix}.intermediate.dense", f"{prefix}.output.dense"
    x = plain_mlp(net, layer, x, up=up, down=down, activation=read_activation(config, "hidden_act"), residual=x)
    return net.layer_norm(x, f"{prefix}.output.LayerNorm")


FAMILY = Family(
    model_type="bert",
    architectures=("BertModel", "BertForSequenceClassification", "BertForMaskedLM"),
    parse_config=partial(parse_config, is_roberta=False),
    forward=partial(forward, is_roberta=False),
    defaults=DEFAULTS,
    extra_keys=("position_embedding_type",),
    tensor_names=TensorNames(
        renames=((r"^(bert|roberta)\.", ""), (r"Norm\.gamma$", "Norm.weight"), (r"Norm\.beta$", "Norm.bias")),
        unused=(r"^(pooler|cls|lm_head)\.", r"\.(position|token_type)_ids$"),
    ),
)
XLM_ROBERTA_FAMILY = replace(
    FAMILY,
    model_type="xlm-roberta",
    architectures=tuple(
        f"{model}{head}"
        for model in ("XLMRoberta", "Roberta")
        for head in ("Model", "ForSequenceClassification", "ForMaskedLM")
    ),
    parse_config=partial(parse_config, is_roberta=True),
    forward=partial(forward, is_roberta=True),
)
