"""Refuses the combinations of a model and options that the engine cannot run. docs/models.md lists them."""

from engine.config.engine_args import EngineArgs
from engine.config.errors import EngineError
from engine.config.model import ModelConfig


def check_features(model: ModelConfig, options: EngineArgs) -> None:
    if model.is_recurrent:
        _refuse_speculation(options, "a recurrent layer cannot take back a rejected draft token")
        _refuse_split(options, "the state of this model's recurrent layers is not sent between nodes")


def _refuse_speculation(options: EngineArgs, reason: str) -> None:
    if options.speculation:
        raise EngineError(f"speculative decoding is not possible, because {reason}; leave out speculative_config")


def _refuse_split(options: EngineArgs, reason: str) -> None:
    if options.role != "mixed":
        raise EngineError(f"this cannot be a {options.role} node, because {reason}; run an ordinary server")
