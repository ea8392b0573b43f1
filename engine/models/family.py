"""What the engine needs to know of a model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from engine.config import EngineError, JsonConfig, ModelConfig, ShardPlan
from engine.config.attention_keys import check_attention_keys
from engine.config.errors import check_choice
from engine.config.model import ReadMoEConfig
from engine.models.decoder import Decoder, MtpNames
from engine.program.ops import Program
from engine.program.recorder import Recorder


@dataclass(frozen=True)
class Family:
    model_type: str
    architectures: tuple[str, ...]
    decoder: Callable[[JsonConfig], Decoder]
    defaults: Mapping[str, object] = field(default_factory=dict)  # for keys that a config may leave out
    ignores: tuple[str, ...] = ()  # keys that mean something only to other families
    fixed: Mapping[str, object] = field(default_factory=dict)  # keys that may have only this value
    implied: Callable[[JsonConfig], Mapping[str, object]] = lambda config: {}  # defaults that follow from other keys
    moe: ReadMoEConfig | None = None
    attention_keys: tuple[str, ...] = ()  # that it implements; see config/attention_keys.py
    gated: bool = False
    mtp: MtpNames | None = None

    def spec(self, config: JsonConfig, *, mtp: bool = False) -> ModelConfig:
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
        return ModelConfig.from_config(self._complete(config), gated=self.gated, moe=self.moe, mtp=mtp)

    def record(self, plan: ShardPlan, config: JsonConfig) -> Program:
        net = Recorder(plan)
        self.decoder(self._complete(config)).forward(net, self.mtp if plan.model.has_mtp else None)
        return net.finish()

    def _complete(self, config: JsonConfig) -> JsonConfig:
        values = {key: value for key, value in config.values.items() if key not in self.ignores}
        config = JsonConfig({**self.defaults, **values}, config.source)
        implied = {key: value for key, value in self.implied(config).items() if key not in config}
        return JsonConfig({**config.values, **implied}, config.source)
