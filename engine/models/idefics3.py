"""Idefics3 and SmolVLM: a Llama whose image tokens take their embeddings from a SigLIP vision tower."""

from engine.config import JsonConfig, ModelConfig
from engine.config.rope import NO_ROPE
from engine.config.vision import CHANNELS, TileGeometry
from engine.models import llama
from engine.models.encoder_layers import encoder_attention, plain_mlp, read_encoder_layers
from engine.models.family import Family
from engine.models.layers import EMBEDDING
from engine.models.standard_config import read_activation, require_value
from engine.program.ops import Value
from engine.program.recorder import Recorder
from engine.program.weights import TensorNames

_TOWER = "model.vision_model"
_TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


def parse_config(config: JsonConfig) -> ModelConfig:
    require_value(config.section("text_config"), "model_type", "llama")
    return llama.parse_config(config)


def forward(net: Recorder, config: JsonConfig) -> Value:
    return llama.forward_from_embeddings(net, config, net.with_input_embeddings(net.embed(EMBEDDING)))


def _tower_config(config: JsonConfig) -> JsonConfig:
    section = config.section("vision_config")
    return JsonConfig({**_TOWER_DEFAULTS, **section.values}, section.source)


def parse_tower_config(config: JsonConfig) -> ModelConfig:
    """The tower's sequence is one tile, and a token is the index of a patch in that tile."""
    tower, num_patches = _tower_config(config), TileGeometry.from_config(config).patches_per_tile
    return ModelConfig(
        vocab_size=num_patches,
        hidden_size=tower.integer("hidden_size"),
        layers=read_encoder_layers(tower),
        max_positions=num_patches,
        rope=NO_ROPE,
        norm_eps=tower.number("layer_norm_eps"),
        tied_embeddings=False,
    )


def tower_forward(net: Recorder, config: JsonConfig) -> Value:
    """Takes the patches in an order in which those of one token are consecutive, so that merging them moves nothing."""
    geometry, activation = TileGeometry.from_config(config), read_activation(_tower_config(config), "hidden_act")
    positions = net.embed(f"{_TOWER}.embeddings.position_embedding")
    patch_shape = CHANNELS, geometry.patch_size, geometry.patch_size
    x = net.patch_embedding(f"{_TOWER}.embeddings.patch_embedding", patch_shape, residual=positions)
    for layer in range(net.model.num_hidden_layers):
        prefix, qkv_names = f"{_TOWER}.encoder.layers.{layer}", ("q_proj", "k_proj", "v_proj")
        normed = net.layer_norm(x, f"{prefix}.layer_norm1")
        x = encoder_attention(
            net, layer, f"{prefix}.self_attn", normed, qkv_names=qkv_names, output_name="out_proj", residual=x
        )
        normed = net.layer_norm(x, f"{prefix}.layer_norm2")
        x = plain_mlp(
            net, layer, normed, up=f"{prefix}.mlp.fc1", down=f"{prefix}.mlp.fc2", activation=activation, residual=x
        )
    merged = net.concatenate_rows(net.layer_norm(x, f"{_TOWER}.post_layernorm"), geometry.merge_size**2)
    return net.linear(merged, {"model.connector.modality_projection.proj": config.integer("hidden_size")})


FAMILY = Family(
    model_type="idefics3",
    architectures=("Idefics3ForConditionalGeneration",),
    parse_config=parse_config,
    forward=forward,
    defaults=llama.DEFAULTS,
    tensor_names=TensorNames(
        renames=((r"^model\.text_model\.", "model."),), unused=(r"^model\.(vision_model|connector)\.",)
    ),
    vision_tower=Family(
        model_type="idefics3_vision",
        architectures=(),
        parse_config=parse_tower_config,
        forward=tower_forward,
        defaults={},
        tensor_names=TensorNames(unused=(r"^model\.text_model\.",)),
    ),
)
