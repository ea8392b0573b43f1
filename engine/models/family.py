"""What the engine needs to know of a model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from engine.program.ops import Program, Value
from engine.program.recorder import Recorder
from engine.spec import Config, EngineError, ModelSpec, ShardPlan
from engine.spec.errors import check_choice


@dataclass(frozen=True)
class Family:
    model_type: str
    architectures: tuple[str, ...]
    forward: Callable[[Recorder, Config], Value]  # returns the logits
    defaults: Mapping[str, object] = field(default_factory=dict)  # for keys that a config may leave out
    ignores: tuple[str, ...] = ()  # keys that mean something only to other families

    def spec(self, config: Config) -> ModelSpec:
        if "quantization_config" in config:
            raise EngineError(
                f"{config.name('quantization_config')} marks a checkpoint that is already quantised; "
                'use its bf16, fp16 or fp32 original, with quantization="wint8" or "wint4"'
            )
        check_choice(config.name("hidden_act"), config.text("hidden_act", "silu"), ("silu", "swish"))
        values = {key: value for key, value in config.values.items() if key not in self.ignores}
        return ModelSpec.from_config(Config({**self.defaults, **values}, config.source))

    def record(self, plan: ShardPlan, config: Config) -> Program:
        net = Recorder(plan)
        return net.finish(self.forward(net, config))
