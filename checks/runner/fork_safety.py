"""Decides whether the forked children of a process would behave like new processes. It reads Linux's `/proc`.

A child gets none of its parent's other threads. It shares the parent's connections, open files, shared memory and
helper processes with every later child, so one experiment could spoil the next.
"""

import os
import stat
from pathlib import Path

import psutil

from checks.runner.process import MarkedProcess

_STATELESS_DEVICES = ("/dev/null", "/dev/urandom", "/dev/random")
_DELETED_SUFFIX = " (deleted)"


def is_safe_to_fork(process: MarkedProcess, run_folder: Path, own_socket: int) -> bool:
    """The process may hold the files in `run_folder`, and the descriptor `own_socket`, since those are ours."""
    pid = process.pid
    try:
        if psutil.Process(pid).num_threads() > 1 or process.helpers() or _has_shared_memory(pid):
            return False
        descriptors = [link for link in Path(f"/proc/{pid}/fd").iterdir() if link.name != str(own_socket)]
        return all(_is_harmless(link, run_folder) for link in descriptors)
    except (psutil.Error, OSError):
        return False


def _has_shared_memory(pid: int) -> bool:
    # The second field of each line holds the permissions, which are `rw-s` for writable, shared memory.
    mappings = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
    return any(mapping.split()[1] in (b"rw-s", b"rwxs") for mapping in mappings)


def _is_harmless(descriptor_link: Path, run_folder: Path) -> bool:
    target = os.readlink(descriptor_link)  # noqa: PTH115 - the target need not be a path
    if target in _STATELESS_DEVICES or Path(target).is_relative_to(run_folder):
        return True
    # pytest captures output in nameless temporary files, which it empties before each test.
    status = descriptor_link.stat()
    return target.endswith(_DELETED_SUFFIX) and stat.S_ISREG(status.st_mode) and status.st_size == 0
