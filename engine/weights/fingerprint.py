"""Identifies the contents of a checkpoint's weight files without reading them whole."""

import hashlib
import os
import time
from collections.abc import Mapping

from engine.config import EngineError
from engine.weights.safetensors_files import StoredTensor, sample_digest

# Two writes within one tick of a file system's clock leave the same timestamps. Some clocks tick every two seconds.
_FINE_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.0


def files_fingerprint(arrays: Mapping[str, StoredTensor]) -> str:
    """Returns a hash that changes whenever one of the tensors' files is replaced or written to.

    As in git's index, a file is known by its inode, its size and its timestamps. A program can restore the modification
    time, as `cp -p` does, but not the change time. A sample of every tensor covers file systems that keep no times.
    """
    digest = hashlib.sha256()
    for path in sorted({array.path for array in arrays.values()}):
        try:
            status = path.stat()
        except OSError as error:
            raise EngineError(f"{path} can no longer be read: {error}") from None
        _wait_for_next_tick(status)
        identity = str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        digest.update(repr(identity).encode())
    # The headers were read earlier, and a file may have been replaced since then.
    headers = [(name, array.path.name, array.shape, array.dtype, array.offset) for name, array in arrays.items()]
    digest.update(repr(headers).encode())
    digest.update(sample_digest(arrays).encode())
    return digest.hexdigest()


def _wait_for_next_tick(status: os.stat_result) -> None:
    """Returns once any further write to a file would give it another change time."""
    has_whole_seconds = status.st_ctime_ns % 10**9 == 0
    tick = _COARSE_TICK_SECONDS if has_whole_seconds else _FINE_TICK_SECONDS
    remaining = status.st_ctime + tick - time.time()
    if remaining > 0:
        time.sleep(min(remaining, tick))  # a file server's clock may be far ahead of this one
