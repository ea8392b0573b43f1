"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import errno
import json
import logging
import os
import re
from pathlib import Path

from engine.config import EngineError, JsonConfig

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_UNWRITABLE = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)


class _UnreachableError(EngineError):
    def __init__(self, message: str, *, unexpected: bool) -> None:
        super().__init__(message)
        self.unexpected = unexpected


class Checkpoint:
    """A hub file is fetched when it is first asked for, so a model that cannot run is refused before its weights."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model)
        self._revision = revision
        path = Path(os.path.expanduser(model))  # noqa: PTH111 - Path.expanduser raises on an unknown user
        self._folder = path.absolute() if self.name and os.path.isdir(path) else None  # noqa: PTH112 - and is_dir on a long name
        if self._folder is None and (not _HUB_NAME.fullmatch(self.name) or os.path.lexists(path)):
            raise EngineError(f"{self.name!r} is neither a folder that holds config.json nor a hub name like org/model")
        if self._folder is None:
            self._revision = self.require("config.json").parent.name  # the commit: every file comes from the same one

    def find(self, name: str) -> Path | None:
        """An optional file. A cached model works offline, so a hub that does not answer counts as lacking it."""
        try:
            return self._locate(name)
        except _UnreachableError as error:
            if error.unexpected:  # leaving a file out can change the results
                logging.getLogger("engine").warning("The hub did not say whether %s has %s.", self.name, name)
            return None

    def require(self, name: str) -> Path:
        if path := self._locate(name):
            return path
        raise EngineError(f"{self.name} has no {name}")

    def text(self, name: str) -> str | None:
        path = self.find(name)
        try:
            return path.read_text(encoding="utf-8-sig") if path else None
        except (OSError, UnicodeError) as error:
            raise EngineError(f"{path} cannot be read as UTF-8 text: {error}") from None

    def config(self, name: str, *, required: bool = False) -> JsonConfig:
        """A JSON file's settings; none if an optional file is absent."""
        path = self.require(name) if required else self.find(name)
        try:
            values = json.loads(path.read_bytes()) if path else {}
        except (OSError, ValueError, RecursionError) as error:
            raise EngineError(f"{path} cannot be read as JSON: {error}") from None
        if not isinstance(values, dict):
            raise EngineError(f"{path} holds a JSON {type(values).__name__}; expected an object")
        return JsonConfig(values, name)

    def _locate(self, name: str) -> Path | None:
        if self._folder is None:
            return self._fetch(name)
        return self._folder / name if (self._folder / name).is_file() else None

    def _fetch(self, name: str) -> Path | None:
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache  # slow to import

        def failure(cause: BaseException) -> str:
            return (
                f"{self.name} is not a folder, and its {name} could not be fetched from the Hugging Face hub. Check "
                f"the name, the revision and the network; a gated or private model needs `hf auth login`.\n{cause}"
            )

        try:
            cached = try_to_load_from_cache(self.name, name, revision=self._revision)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None  # the cache also knows what does not exist
            logging.getLogger("engine").info("Asking the hub for %s of %s", name, self.name)
            return Path(hf_hub_download(self.name, name, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__ or error
            absent = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404  # a mirror's way
            raise _UnreachableError(failure(cause), unexpected=not (absent or constants.HF_HUB_OFFLINE)) from None
        except errors.EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in _UNWRITABLE:
                raise EngineError(
                    f"{name} of {self.name} cannot be kept in the hub's cache: {error}; HF_HOME can name another folder"
                ) from None
            raise EngineError(failure(error)) from None
