"""What the engine needs to know of a model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from engine.models.decoder import Decoder
from engine.program.ops import Program
from engine.program.recorder import Recorder
from engine.spec import Config, ModelSpec, ShardPlan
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
    gated: bool = False

    def spec(self, config: Config) -> ModelSpec:
        check_choice(config.name("hidden_act"), config.text("hidden_act", "silu"), ("silu", "swish"))
        for key, value in self.fixed.items():
            if key in config:
                check_choice(config.name(key), config.values[key], (value,))
        return ModelSpec.from_config(self._complete(config), gated=self.gated, mixture=self.mixture)

    def record(self, plan: ShardPlan, config: Config) -> Program:
        net = Recorder(plan)
        return net.finish(self.decoder(self._complete(config)).forward(net))

    def _complete(self, config: Config) -> Config:
        values = {key: value for key, value in config.values.items() if key not in self.ignores}
        config = Config({**self.defaults, **values}, config.source)
        implied = {key: value for key, value in self.implied(config).items() if key not in config}
        return Config({**config.values, **implied}, config.source)
