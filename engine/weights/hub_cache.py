"""Looks files up in the Hugging Face hub's local cache, which has a documented layout.

`huggingface_hub.try_to_load_from_cache` does the same, but importing it also imports an HTTP client, which takes as
long as the rest of a warm start. Whatever is not found here is left to that library.
"""

import hashlib
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

# A mirror may come to have a file that it lacked, so its answer is not kept for ever as the hub's is.
MIRROR_ANSWER_SECONDS = 24 * 3600


class HubCache:
    """The cached files of one revision of a model. Paths are tested with os.path, which raises for no odd name."""

    def __init__(self, model: str, revision: str | None) -> None:
        self._folder = Path(constants.HF_HUB_CACHE, "--".join(["models", *model.split("/")]))
        self._mirror_records = self._folder / ".paddock_no_exist"
        self._commit = revision or "main"
        with suppress(OSError, ValueError):  # a commit's hash has no file under refs/
            self._commit = (self._folder / "refs" / self._commit).read_text()

    def find(self, name: str) -> Path | None:
        path = self._folder / "snapshots" / self._commit / name
        return path if os.path.isfile(path) else None  # noqa: PTH113

    def is_known_to_be_absent(self, name: str) -> bool:
        """Returns whether the hub has said that the revision has no such file."""
        return os.path.isfile(self._folder / ".no_exist" / self._commit / name)  # noqa: PTH113

    def mirror_lacked(self, name: str) -> bool:
        """Returns whether the mirror that is in use has recently answered a request for the file with a plain 404."""
        try:
            age = time.time() - self._mirror_record(name).stat().st_mtime
        except (OSError, ValueError):
            return False
        return 0 <= age < MIRROR_ANSWER_SECONDS

    def record_that_mirror_lacks(self, name: str) -> None:
        """The library records only the hub's own error code, so without this each start would ask a mirror again."""
        record = self._mirror_record(name)
        with suppress(OSError):  # the cache may be read-only
            record.parent.mkdir(exist_ok=True)
            record.touch()

    def forget_what_mirrors_lack(self) -> None:
        shutil.rmtree(self._mirror_records, ignore_errors=True)  # there may be no records, or a read-only cache

    def _mirror_record(self, name: str) -> Path:
        request = repr((constants.ENDPOINT, self._commit, name))
        return self._mirror_records / hashlib.sha256(request.encode()).hexdigest()
