"""Refuses the combinations of a model and options that the engine cannot run. docs/models.md lists them."""

from engine.config.engine_args import EngineArgs
from engine.config.errors import EngineError
from engine.config.model import ModelConfig


def check_features(model: ModelConfig, options: EngineArgs, *, has_vision_tower: bool) -> None:
    if model.is_recurrent:
        _refuse_speculation(options, "a recurrent layer cannot take back a rejected draft token")
        _refuse_split(options, "the state of this model's recurrent layers is not sent between nodes")
    if model.pooling:
        _refuse_speculation(options, "this model generates no tokens")
        _refuse_split(options, "this model generates no tokens")
        if options.enable_lora:
            raise EngineError("LoRA adapters work only with a model that generates tokens; leave out enable_lora")
    if options.enable_lora:
        _refuse_split(options, "a request's LoRA adapter is not sent between nodes")
        if options.kv_dtype == "fp8":
            raise EngineError(
                'kv_cache_dtype="fp8" excludes enable_lora, because the cache is scaled for the base weights; '
                "leave out one of the two"
            )
    if has_vision_tower and options.max_images:
        _refuse_split(options, 'images are not sent between nodes (limit_mm_per_prompt={"image": 0} turns them off)')


def _refuse_speculation(options: EngineArgs, reason: str) -> None:
    if options.speculation:
        raise EngineError(f"speculative decoding is not possible, because {reason}; leave out speculative_config")


def _refuse_split(options: EngineArgs, reason: str) -> None:
    if options.role != "mixed":
        raise EngineError(f"this cannot be a {options.role} node, because {reason}; run an ordinary server")
