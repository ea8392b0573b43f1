"""Loads a tokeniser on a thread of its own, while a command is still importing the rest of the engine.

Loading takes about as long as those imports, and `tokenizers` releases the GIL for it. So that the thread can start
early, this module must not import NumPy, directly or through another module.
"""

import os
import threading
from contextlib import suppress
from pathlib import Path

from engine.config import EngineError
from engine.frontend.tokenizer import Tokenizer
from engine.weights.gguf.metadata import preload_metadata
from engine.weights.hub_cache import HubCache


class _Preload(threading.Thread):
    def __init__(self, definition: str) -> None:
        super().__init__(name="tokenizer-preload")
        self._definition = definition
        self.tokenizer: Tokenizer | None = None

    def run(self) -> None:
        with suppress(EngineError):  # `load_tokenizer` tries again, and reports the error
            self.tokenizer = Tokenizer(self._definition)


_preloads: dict[str, _Preload] = {}  # by the text of tokenizer.json, so that a wrong guess of the file is never used


def preload_tokenizer(model: str, revision: str | None) -> None:
    """Starts to load a model's tokeniser if its file is on this machine already. It never asks the hub."""
    with suppress(OSError, ValueError):  # opening the checkpoint reports what is wrong with it
        definition = _find_definition(model, revision)
        if definition:
            _preloads[definition] = _Preload(definition)
            _preloads[definition].start()


def _find_definition(model: str, revision: str | None) -> str | None:
    """Returns the text of a model's tokenizer.json, which for a GGUF file is built from its metadata."""
    local_path = Path(os.path.expanduser(model))  # noqa: PTH111 - pathlib raises for an unknown user
    gguf_file = local_path if local_path.is_file() else _cached_gguf_file(model, revision)
    if gguf_file:
        return preload_metadata(gguf_file, model).vocabulary.definition_text
    local_file = local_path / "tokenizer.json"
    path = local_file if local_file.is_file() else HubCache(model, revision).find("tokenizer.json")
    return path.read_text(encoding="utf-8-sig") if path else None


def _cached_gguf_file(model: str, revision: str | None) -> Path | None:
    """Looks a name like org/repository/file.gguf up in the hub's local cache."""
    match model.split("/", 2):
        case [organization, repository, file_name] if file_name.endswith(".gguf"):
            return HubCache(f"{organization}/{repository}", revision).find(file_name)
    return None


def load_tokenizer(definition: str) -> Tokenizer:
    """Returns the tokeniser for the text of a tokenizer.json. If that is being preloaded, this waits for the thread."""
    preload = _preloads.pop(definition, None)
    if preload:
        preload.join()
        if preload.tokenizer:
            return preload.tokenizer
    return Tokenizer(definition)
