"""Keeps packed weights on disk, so that a later start maps them instead of quantising the checkpoint again.

An entry is one file: the packed bytes, followed by a checksum of those bytes and of the entry's key. A file is written
under a temporary name and never changes once it has its final name. So processes need no lock, and deleting an entry
does not disturb a process that has mapped it. The cache only saves time: none of its failures stops a model loading.
"""

import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
from argparse import ArgumentTypeError
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu.build import user_cache_folder
from engine.backends.cpu.mapped_file import map_read_only, read_copy
from engine.config import EngineError
from engine.config.flags import absolute_path, quantity

DEFAULT_MAX_BYTES = 20 * 10**9

# The folder may be one that holds other files too. Only files with such a name are ever deleted.
_FILE_NAME = re.compile(r"[0-9a-f]{64}\.(weights|\w+\.partial)")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_CHECKSUM_BLOCK_BYTES = 4096
_ABANDONED_AFTER_SECONDS = 3600  # a partial file that nothing has written to for this long was left by a killed process

logger = logging.getLogger("engine")


class CacheFile(NamedTuple):
    path: Path
    num_bytes: int
    last_used: float


@dataclass(frozen=True)
class WeightCache:
    """A folder of entries. A key is a SHA-256 hash, in hexadecimal, of everything that decides an entry's bytes."""

    folder: Path
    max_bytes: int

    @classmethod
    def from_environment(cls) -> "WeightCache":
        size = os.environ.get("ENGINE_WEIGHT_CACHE_SIZE")
        try:
            max_bytes = quantity(size) if size else DEFAULT_MAX_BYTES
        except ArgumentTypeError:
            max_bytes = -1
        if max_bytes < 0:
            raise EngineError(f"ENGINE_WEIGHT_CACHE_SIZE is {size!r}; expected a size such as 50GB, or 0 for no cache")
        try:
            folder = os.environ.get("ENGINE_WEIGHT_CACHE") or str(user_cache_folder() / "weights")
        except RuntimeError:  # the user has no home folder, as in some containers
            return cls(Path(os.devnull), max_bytes=0)
        return cls(absolute_path(folder), max_bytes)

    def load(self, key: str, num_bytes: int, *, copy: bool = False) -> NDArray[np.uint8] | None:
        """Returns an entry's bytes as a read-only array, or None if the cache has no intact entry for the key.

        With `copy`, the file is read into this process's own memory, and never mapped.
        """
        path = self._entry_path(key)
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_uid != os.geteuid():  # in a shared folder, another user could have put anything there
                    return None
                if status.st_size == num_bytes + _CHECKSUM_BYTES:
                    contents = read_copy(file, num_bytes) if copy else map_read_only(file, num_bytes)
                    if os.pread(file.fileno(), _CHECKSUM_BYTES, num_bytes) == _checksum(key, contents):
                        with suppress(OSError):  # a read-only cache is still useful
                            os.utime(path)  # the time of last use, since many systems do not record access times
                        return contents
            logger.warning("%s is damaged, so the weights are packed again.", path)
            path.unlink()
        except FileNotFoundError:
            pass
        except OSError as error:
            logger.info("The weight cache cannot be read: %s", error)
        return None

    def store(self, key: str, contents: NDArray[np.uint8]) -> None:
        """Adds an entry if there is room for it, and evicts the least recently used ones beyond the size limit."""
        entry_bytes = len(contents) + _CHECKSUM_BYTES
        if entry_bytes > self.max_bytes:
            logger.info("The packed weights are not cached, because they are larger than ENGINE_WEIGHT_CACHE_SIZE.")
            return
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._shrink_to(self.max_bytes - entry_bytes)
            if entry_bytes > shutil.disk_usage(self.folder).free // 2:
                logger.info("The packed weights are not cached, because the disk of %s is nearly full.", self.folder)
                return
            self._write(key, contents)
            self._shrink_to(self.max_bytes)  # another process may have added an entry meanwhile
        except OSError as error:
            logger.info("The packed weights are not cached: %s; ENGINE_WEIGHT_CACHE can name another folder.", error)

    def files(self) -> list[CacheFile]:
        """Returns the entries and the partly written files, beginning with the least recently used."""
        files = []
        for path in self.folder.glob("*"):
            if _FILE_NAME.fullmatch(path.name):
                with suppress(FileNotFoundError):  # another process has just evicted or renamed it
                    status = path.stat()
                    if status.st_uid == os.geteuid():
                        files.append(CacheFile(path, status.st_size, status.st_mtime))
        return sorted(files, key=lambda file: file.last_used)

    def clear(self) -> None:
        for file in self.files():
            file.path.unlink(missing_ok=True)

    def _entry_path(self, key: str) -> Path:
        return self.folder / f"{key}.weights"

    def _write(self, key: str, contents: NDArray[np.uint8]) -> None:
        """The file is not synced, because the checksum shows if a power failure has left it incomplete."""
        # mkstemp makes a file that only its owner can read, which matters for private weights.
        descriptor, name = tempfile.mkstemp(prefix=f"{key}.", suffix=".partial", dir=self.folder)
        partial = Path(name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(contents.data)
                file.write(_checksum(key, contents))
            partial.replace(self._entry_path(key))
        finally:
            partial.unlink(missing_ok=True)

    def _shrink_to(self, max_bytes: int) -> None:
        files = self.files()
        total_bytes = sum(file.num_bytes for file in files)
        for file in files:
            is_abandoned = file.path.suffix == ".partial" and time.time() - file.last_used > _ABANDONED_AFTER_SECONDS
            if total_bytes > max_bytes or is_abandoned:
                file.path.unlink(missing_ok=True)
                total_bytes -= file.num_bytes


def _checksum(key: str, contents: NDArray[np.uint8]) -> bytes:
    """Hashes the sum of each block's 64-bit words. That shows flipped bits, and lost or misplaced blocks.

    The sums are computed at the speed of memory. A CRC or a hash of every byte takes at least five times as long.
    """
    end_of_blocks = len(contents) - len(contents) % _CHECKSUM_BLOCK_BYTES
    blocks = contents[:end_of_blocks].reshape(-1, _CHECKSUM_BLOCK_BYTES).view(np.uint64)
    checksum = hashlib.sha256(key.encode())
    checksum.update(blocks.sum(axis=1).data)
    checksum.update(contents[end_of_blocks:].data)
    return checksum.digest()
