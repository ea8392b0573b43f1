"""Reads the files in which sentence-transformers keeps a checkpoint's pooling settings."""

from pathlib import PurePosixPath

from engine.config import EngineError, JsonConfig
from engine.config.pooling import POOLING_KEY
from engine.weights.checkpoint import Checkpoint

_MODULES = ("Transformer", "Pooling", "Normalize")
# Older versions have a flag for each mode.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# These keys of sentence_bert_config.json pass arbitrary arguments to transformers' config or tokeniser.
_ARGUMENT_KEYS = ("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs", "processing_kwargs")


def with_pooling_settings(checkpoint: Checkpoint, config: JsonConfig) -> JsonConfig:
    """Returns the config with the checkpoint's settings under POOLING_KEY, for models/pooling.py to read."""
    folders = _module_folders(checkpoint)
    if not folders:
        return config
    transformer = checkpoint.config("sentence_bert_config.json")
    _check_transformer(transformer)
    tokenizer = checkpoint.config("tokenizer_config.json")
    general = checkpoint.config("config_sentence_transformers.json")
    prompt = general.section("prompts").text(general.text("default_prompt_name", ""), "")
    settings = {
        "max_length": transformer.values.get("max_seq_length") or _tokenizer_max_length(tokenizer),
        "truncates_left": tokenizer.text("truncation_side", "right") == "left",
        "lower_case": transformer.flag("do_lower_case"),
        "normalize": "Normalize" in folders,
        "prompt": prompt,
        "dimensions": general.values.get("truncate_dim"),
        "activation": general.values.get("activation_fn"),
    }
    if "Pooling" in folders:
        pooling = checkpoint.config(str(folders["Pooling"] / "config.json"), required=True)
        if prompt and not pooling.flag("include_prompt", True):
            raise EngineError(f"{pooling.name('include_prompt')} is false, but the engine pools over all tokens")
        settings["mode"] = _mode(pooling)
    return JsonConfig({**config.values, POOLING_KEY: settings}, config.source)


def _module_folders(checkpoint: Checkpoint) -> dict[str, PurePosixPath]:
    """Returns the folder of each of the checkpoint's modules, by the name of its class."""
    modules = checkpoint.json("modules.json")
    folders = {}
    for entry in JsonConfig({"modules": modules}, "modules.json").items("modules"):
        module = JsonConfig({"an entry": entry}, "modules.json").section("an entry")
        kind, folder = module.text("type").rpartition(".")[2], PurePosixPath(module.text("path", ""))
        if kind not in _MODULES:
            raise EngineError(f"modules.json lists a {kind} module, but the engine runs only {', '.join(_MODULES)}")
        if folder.is_absolute() or ".." in folder.parts:
            raise EngineError(f"modules.json names {folder}, which lies outside the checkpoint")
        folders[kind] = folder
    return folders


def _check_transformer(transformer: JsonConfig) -> None:
    """Refuses the settings with which sentence-transformers would give the model another input than the engine does."""
    if "message" in transformer.section("modality_config"):
        raise EngineError(
            f"{transformer.name('modality_config')} has 'message', so this model expects each text in its chat "
            "template, which the engine does not apply for embeddings or scores"
        )
    for key in _ARGUMENT_KEYS:
        if transformer.values.get(key):
            raise EngineError(
                f"{transformer.name(key)} is {transformer.values[key]!r:.80}, which the engine does not implement; "
                "if it has no effect on this model, delete it"
            )


def _tokenizer_max_length(tokenizer: JsonConfig) -> int | None:
    """Newer versions keep the limit only here. A tokeniser with no limit has a huge number."""
    length = tokenizer.values.get("model_max_length")
    return length if isinstance(length, int) and length < 2**31 else None


def _mode(pooling: JsonConfig) -> str:
    """Several modes, whose results are concatenated, give a name that the engine then refuses."""
    modes = pooling.values.get("pooling_mode") or [mode for key, mode in _MODE_FLAGS.items() if pooling.flag(key)]
    return " and ".join(map(str, modes or ["mean"])) if isinstance(modes, list) else str(modes)
