"""Reads how a pooling model turns its hidden states into an embedding or a score."""

from dataclasses import replace
from typing import cast, get_args

from engine.config import EngineError, JsonConfig, ModelConfig, PoolingConfig
from engine.config.errors import check_choice
from engine.config.pooling import POOLING_KEY, PoolingMode

_SIGMOID, _IDENTITY = "Sigmoid", "Identity"  # the ends of the names of PyTorch's classes


def with_pooling(model: ModelConfig, config: JsonConfig, default_mode: PoolingMode | None) -> ModelConfig:
    """Returns the model with its PoolingConfig, if it has one.

    `default_mode` is for a checkpoint that has no sentence-transformers settings. With None, such a model generates.
    """
    settings = config.section(POOLING_KEY)
    if "max_length" in settings:
        model = replace(model, max_positions=min(model.max_positions, settings.integer("max_length")))
    if is_classifier(config):
        return replace(model, pooling=_with_text_settings(_read_scoring(config, settings), settings))
    if "mode" not in settings and default_mode is None:
        return model

    mode = settings.text("mode", default_mode)
    check_choice("the checkpoint's pooling mode", mode, get_args(PoolingMode) if model.is_encoder else ["lasttoken"])
    pooling = PoolingConfig(
        task="embed",
        mode=cast(PoolingMode, mode),
        size=model.hidden_size,
        normalize=settings.flag("normalize", "mode" not in settings),
        is_matryoshka=config.flag("is_matryoshka") or "matryoshka_dimensions" in config or "dimensions" in settings,
        default_dimensions=settings.integer("dimensions") if "dimensions" in settings else None,
        mode_is_assumed="mode" not in settings,
    )
    return replace(model, pooling=_with_text_settings(pooling, settings), tied_embeddings=False)


def is_classifier(config: JsonConfig) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in config.items("architectures"))


def _read_scoring(config: JsonConfig, settings: JsonConfig) -> PoolingConfig:
    """A cross-encoder's score goes through a sigmoid, unless its sentence-transformers settings say otherwise."""
    num_labels = len(config.section("id2label").values) or config.integer("num_labels", 2)
    if num_labels != 1:
        raise EngineError(
            f"this classifier has {num_labels} labels, but the engine runs only rerankers, which have one"
        )
    activation = config.text("sbert_ce_default_activation_function", _SIGMOID)
    activation = config.section("sentence_transformers").text("activation_fn", activation)
    activation = settings.text("activation", activation).rpartition(".")[2]
    check_choice("the reranker's activation function", activation, (_SIGMOID, _IDENTITY))
    return PoolingConfig("score", "cls", size=1, sigmoid=activation == _SIGMOID)


def _with_text_settings(pooling: PoolingConfig, settings: JsonConfig) -> PoolingConfig:
    """Adds the settings that say how a text is prepared, which embedding models and rerankers have alike."""
    return replace(
        pooling,
        lower_case=settings.flag("lower_case"),
        prompt=settings.text("prompt", ""),
        truncates_left=settings.flag("truncates_left"),
    )
