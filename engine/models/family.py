"""What the engine needs to know of a model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from engine.models.decoder import Decoder, MtpNames
from engine.program.ops import Program
from engine.program.recorder import Recorder
from engine.spec import Config, EngineError, ModelSpec, ShardPlan
from engine.spec.attention_keys import check_attention_keys
from engine.spec.errors import check_choice
from engine.spec.model import ReadMixture


@dataclass(frozen=True)
class Family:
    model_type: str
    architectures: tuple[str, ...]
    decoder: Callable[[Config], Decoder]
    defaults: Mapping[str, object] = field(default_factory=dict)  # for keys that a config may leave out
    ignores: tuple[str, ...] = ()  # keys that mean something only to other families
    fixed: Mapping[str, object] = field(default_factory=dict)  # keys that may have only this value
    implied: Callable[[Config], Mapping[str, object]] = lambda config: {}  # defaults that follow from other keys
    mixture: ReadMixture | None = None
    attention_keys: tuple[str, ...] = ()  # that it implements; see spec/attention_keys.py
    gated: bool = False
    mtp: MtpNames | None = None

    def spec(self, config: Config, *, mtp: bool = False) -> ModelSpec:
        if mtp and not (self.mtp and config.integer("num_nextn_predict_layers", 0, least=0)):
            raise EngineError(
                "the method mtp needs a DeepSeek-V3, GLM-4.5 or ERNIE-4.5-MoE checkpoint with num_nextn_predict_layers "
                f"of 1 or more, and this {self.model_type} has none; use ngram or draft_model"
            )
        check_choice(config.name("hidden_act"), config.text("hidden_act", "silu"), ("silu", "swish"))
        check_attention_keys(config, self.attention_keys)
        for key, value in self.fixed.items():
            if key in config:
                check_choice(config.name(key), config.values[key], (value,))
        return ModelSpec.from_config(self._complete(config), gated=self.gated, mixture=self.mixture, mtp=mtp)

    def record(self, plan: ShardPlan, config: Config) -> Program:
        net = Recorder(plan)
        self.decoder(self._complete(config)).forward(net, self.mtp if plan.model.has_mtp else None)
        return net.finish()

    def _complete(self, config: Config) -> Config:
        values = {key: value for key, value in config.values.items() if key not in self.ignores}
        config = Config({**self.defaults, **values}, config.source)
        implied = {key: value for key, value in self.implied(config).items() if key not in config}
        return Config({**config.values, **implied}, config.source)
