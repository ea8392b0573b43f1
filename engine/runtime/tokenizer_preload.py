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
    """Starts to load a model's tokenizer.json if that is on this machine already. It never asks the hub."""
    local_file = Path(os.path.expanduser(model), "tokenizer.json")  # noqa: PTH111 - pathlib raises for an unknown user
    with suppress(OSError, ValueError):
        path = local_file if local_file.is_file() else HubCache(model, revision).find("tokenizer.json")
        if path:
            definition = path.read_text(encoding="utf-8-sig")
            _preloads[definition] = _Preload(definition)
            _preloads[definition].start()


def load_tokenizer(definition: str) -> Tokenizer:
    """Returns the tokeniser for the text of a tokenizer.json. If that is being preloaded, this waits for the thread."""
    preload = _preloads.pop(definition, None)
    if preload:
        preload.join()
        if preload.tokenizer:
            return preload.tokenizer
    return Tokenizer(definition)
