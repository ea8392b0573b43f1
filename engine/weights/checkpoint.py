"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import errno
import json
import logging
import os
import re
from pathlib import Path

from huggingface_hub import constants

from engine.config import EngineError, JsonConfig
from engine.weights.hub_cache import HubCache

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CACHE_WRITE_ERRNOS = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)


class _HubUnavailableError(EngineError):
    """A file is not in the local cache, and the hub did not say whether it exists."""

    def __init__(self, message: str, *, is_plain_404: bool) -> None:
        super().__init__(message)
        self.is_plain_404 = is_plain_404  # a mirror reports a missing file so, without the hub's error code


class Checkpoint:
    """A model's files. Each is downloaded on first use, so a model that cannot run is refused before its weights."""

    def __init__(
        self, model: str | os.PathLike[str], revision: str | None = None, first_file: str = "config.json"
    ) -> None:
        """`first_file` is a file that a model on the hub must have."""
        self.name = os.fspath(model)
        self._revision = revision
        self._folder: Path | None = None  # None for a model on the hub
        # pathlib would raise here: Path.expanduser for an unknown user, and Path.is_dir for a very long name.
        path = Path(os.path.expanduser(model))  # noqa: PTH111
        if self.name and os.path.isdir(path):  # noqa: PTH112
            self._folder = path.absolute()
        elif _HUB_NAME.fullmatch(self.name) and not os.path.lexists(path):
            # The hub's cache names a snapshot's folder after its commit. Every later file is taken from that commit.
            self._revision = self.require(first_file).parents[first_file.count("/")].name
        else:
            raise EngineError(
                f"{self.name!r} is neither a folder that holds {first_file} nor a hub name like org/model"
            )

    def find(self, name: str) -> Path | None:
        """Returns the path of an optional file, or None if there is no such file.

        A cached model has to work offline, so the file also counts as absent if the hub does not answer.
        """
        if self._folder:
            return self._locate(name)
        hub_cache = HubCache(self.name, self._revision)
        if constants.HF_HUB_OFFLINE or hub_cache.mirror_lacked(name):
            return hub_cache.find(name)
        try:
            return self._locate(name)
        except _HubUnavailableError as error:
            if error.is_plain_404:
                hub_cache.record_that_mirror_lacks(name)
            else:  # going on without a file can change the results
                logging.getLogger("engine").warning(
                    "The hub did not say whether %s has %s, so the model is loaded without it.", self.name, name
                )
            return None

    def forget_missing_files(self) -> None:
        """Makes the next start ask a mirror again. Call it before failing for the lack of a file that `find` missed."""
        if self._folder is None:
            HubCache(self.name, self._revision).forget_what_mirrors_lack()

    def require(self, name: str) -> Path:
        """Returns the path of a file that the checkpoint must have."""
        path = self._locate(name)
        if path is None:
            hint = f", or the name of a GGUF file, like {self.name}/model.gguf" if name == "config.json" else ""
            raise EngineError(
                f"{self.name} has no {name}; expected a complete checkpoint in Hugging Face's format{hint}"
            )
        return path

    def text(self, name: str) -> str | None:
        """Returns the text of an optional file, or None if there is no such file."""
        path = self.find(name)
        try:
            return path.read_text(encoding="utf-8-sig") if path else None
        except (OSError, UnicodeError) as error:
            raise EngineError(f"{path} cannot be read as UTF-8 text: {error}") from None

    def json(self, name: str) -> object:
        """Returns the contents of an optional JSON file, or None if there is no such file."""
        path = self.find(name)
        return _read_json(path) if path else None

    def config(self, name: str, *, required: bool = False) -> JsonConfig:
        """Returns the settings in a JSON file. They are empty if an optional file is absent."""
        path = self.require(name) if required else self.find(name)
        values = _read_json(path) if path else {}
        if not isinstance(values, dict):
            raise EngineError(f"{path} holds a JSON {type(values).__name__}; expected an object")
        return JsonConfig(values, name)

    def _locate(self, name: str) -> Path | None:
        if self._folder is None:
            return self._download(name)
        path = self._folder / name
        return path if path.is_file() else None

    def _download(self, name: str) -> Path | None:
        """Returns the path of a file in the hub's local cache, after downloading it if necessary."""
        hub_cache = HubCache(self.name, self._revision)
        cached = hub_cache.find(name)
        if cached or hub_cache.is_known_to_be_absent(name):
            return cached
        from huggingface_hub import errors, hf_hub_download  # slow to import

        try:
            if not constants.HF_HUB_OFFLINE:
                logging.getLogger("engine").info("Asking the hub for %s of %s", name, self.name)
            return Path(hf_hub_download(self.name, name, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__ or error
            is_plain_404 = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
            raise _HubUnavailableError(self._describe_failure(name, cause), is_plain_404=is_plain_404) from None
        except errors.EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in _CACHE_WRITE_ERRNOS:
                raise EngineError(
                    f"{name} of {self.name} cannot be saved in the hub's cache: {error}; "
                    "HF_HOME can name another folder"
                ) from None
            raise EngineError(self._describe_failure(name, error)) from None

    def _describe_failure(self, name: str, cause: BaseException) -> str:
        return (
            f"{self.name} is not a folder, and its {name} could not be fetched from the Hugging Face hub. Check "
            f"the name, the revision and the network; a gated or private model needs `hf auth login`.\n{cause}"
        )


def _read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise EngineError(f"{path} cannot be read as JSON: {error}") from None
