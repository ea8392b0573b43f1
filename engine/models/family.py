"""The record that a model family's file exports as `FAMILY`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from engine.config import EngineError, JsonConfig, LayerConfig, ModelConfig, ShardPlan
from engine.config.model import MAX_LAYERS
from engine.models.pooling import with_pooling
from engine.models.standard_config import STANDARD_KEYS, read_num_layers
from engine.models.unsupported_keys import check_unsupported_keys
from engine.program.ops import MAIN_PROGRAM, MTP_PROGRAM, Program, Value
from engine.program.recorder import Recorder
from engine.program.weights import TensorNames

# A forward pass runs once, at start-up. It records ops in the Recorder, and returns the logits.
Forward = Callable[[Recorder, JsonConfig], Value]

# A checkpoint that was saved without its head, as embedding models are, has no "model." in front of its names.
DECODER_NAMES = TensorNames(renames=((r"^(?=embed_tokens\.|layers\.|norm\.)", "model."),))


@dataclass(frozen=True)
class MtpSupport:
    """How a family runs the multi-token prediction (MTP) layer that its checkpoints may have."""

    parse_layer: Callable[[JsonConfig], LayerConfig]
    forward: Forward
    # The prefix of the names of an MTP layer's tensors. `{layer}` is its index, counting on from the model's layers.
    tensor_prefix: str


@dataclass(frozen=True)
class Family:
    """Both functions get the checkpoint's config.json, with `defaults` filled in for the keys that it leaves out."""

    model_type: str
    architectures: tuple[str, ...]
    parse_config: Callable[[JsonConfig], ModelConfig]
    forward: Forward
    defaults: Mapping[str, object]
    extra_keys: tuple[str, ...] = ()  # the attention and RoPE keys that the family accepts beyond STANDARD_KEYS
    mtp: MtpSupport | None = None
    tensor_names: TensorNames = DECODER_NAMES
    vision_tower: "Family | None" = None  # a second model in the same checkpoint, which turns images into embeddings
    # Architectures that are saved without a head. They give the last token's hidden state as an embedding.
    headless_architectures: tuple[str, ...] = ()

    def model_config(self, config: JsonConfig, *, with_mtp: bool = False) -> ModelConfig:
        """Checks and parses a checkpoint's config. `with_mtp` appends its first MTP layer to the model's layers."""
        check_unsupported_keys(language_model_config(config), (*STANDARD_KEYS, *self.extra_keys))
        config = self._with_defaults(config)
        model = self.parse_config(config)
        if not model.is_encoder:
            is_headless = any(name in config.items("architectures") for name in self.headless_architectures)
            model = with_pooling(model, config, "lasttoken" if is_headless else None)
        if not with_mtp:
            return model
        if not self.mtp or not _num_mtp_layers(config):
            raise EngineError(
                "the method mtp needs a DeepSeek-V3, GLM-4.5 or ERNIE-4.5-MoE checkpoint with num_nextn_predict_layers "
                f"of 1 or more, and this {self.model_type} has none; use ngram or draft_model"
            )
        return replace(model, layers=(*model.layers, self.mtp.parse_layer(config)), has_mtp=True)

    def record(self, plan: ShardPlan, config: JsonConfig) -> Program:
        """Runs the forward pass over symbolic values, and returns the program of the rank that `plan` describes."""
        net, config = Recorder(plan), self._with_defaults(config)
        net.end_subprogram(MAIN_PROGRAM, self.forward(net, config))
        if self.mtp and plan.model.has_mtp:
            net.end_subprogram(MTP_PROGRAM, self.mtp.forward(net, config))
        return net.finish()

    def names_in_checkpoint(self, config: JsonConfig) -> TensorNames:
        """Returns `tensor_names`, and adds that the checkpoint's MTP tensors may go unused."""
        if not self.mtp:
            return self.tensor_names
        first = read_num_layers(config)
        layers = range(first, first + _num_mtp_layers(config))
        patterns = ("^" + re.escape(self.mtp.tensor_prefix.format(layer=layer)) for layer in layers)
        return self.tensor_names._replace(unused=(*self.tensor_names.unused, *patterns))

    def _with_defaults(self, config: JsonConfig) -> JsonConfig:
        """A key that the config sets to null stays absent, as Mistral's `sliding_window` does."""
        return JsonConfig({**self.defaults, **language_model_config(config).values}, config.source)


def language_model_config(config: JsonConfig) -> JsonConfig:
    """A multimodal checkpoint nests its language model's keys in `text_config`. This lifts them to the top level."""
    values = {**config.values, **config.section("text_config").values}
    for key in "architectures", "model_type", "tie_word_embeddings":  # the whole model's values of these count
        if key in config:
            values[key] = config.values[key]
    return JsonConfig(values, config.source)


def _num_mtp_layers(config: JsonConfig) -> int:
    return config.integer("num_nextn_predict_layers", 0, minimum=0, maximum=MAX_LAYERS)
