"""The record that a model family's file exports as `FAMILY`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from engine.config import EngineError, JsonConfig, LayerConfig, ModelConfig, ShardPlan
from engine.config.model import MAX_LAYERS
from engine.models.standard_config import STANDARD_KEYS, read_num_layers
from engine.models.unsupported_keys import check_unsupported_keys
from engine.program.ops import MAIN_PROGRAM, MTP_PROGRAM, Program, Value
from engine.program.recorder import Recorder

# A forward pass runs once, at start-up. It records ops in the Recorder, and returns the logits.
Forward = Callable[[Recorder, JsonConfig], Value]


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

    def model_config(self, config: JsonConfig, *, with_mtp: bool = False) -> ModelConfig:
        """Checks and parses a checkpoint's config. `with_mtp` appends its first MTP layer to the model's layers."""
        check_unsupported_keys(config, (*STANDARD_KEYS, *self.extra_keys))
        config = self._with_defaults(config)
        model = self.parse_config(config)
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

    def mtp_tensor_prefixes(self, config: JsonConfig) -> tuple[str, ...]:
        """Returns the name prefixes of the checkpoint's MTP tensors, which may go unused without a warning."""
        if not self.mtp:
            return ()
        first = read_num_layers(config)
        layers = range(first, first + _num_mtp_layers(config))
        return tuple(self.mtp.tensor_prefix.format(layer=layer) for layer in layers)

    def _with_defaults(self, config: JsonConfig) -> JsonConfig:
        """A key that the config sets to null stays absent, as Mistral's `sliding_window` does."""
        return JsonConfig({**self.defaults, **config.values}, config.source)


def _num_mtp_layers(config: JsonConfig) -> int:
    return config.integer("num_nextn_predict_layers", 0, minimum=0, maximum=MAX_LAYERS)
