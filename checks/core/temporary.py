"""Temporary folders that the next run removes if `checks` is killed before it can remove them itself.

A folder that is in use is locked with `flock`. The operating system releases the lock when the process ends, so a
folder of ours that is not locked is a leftover.
"""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = "checks-"
_MARKER_FILE = ".paddock-scratch"  # distinguishes our folders from other programs' folders with the same prefix


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield an empty folder, and remove it afterwards."""
    # The lock and the marker file are on an outer folder, so that the folder which the caller gets is empty.
    outer_folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    with ExitStack() as stack:
        stack.callback(remove_tree, outer_folder)
        with suppress(OSError):  # a folder that cannot be locked gets no marker, so no other run will remove it
            stack.enter_context(_lock_folder(outer_folder))
            (outer_folder / _MARKER_FILE).touch()
        folder = outer_folder / "w"  # the name is short because the path of a Unix socket is limited to about 100 bytes
        folder.mkdir()
        try:
            yield folder
        finally:
            remove_tree(folder)  # the content goes before the marker, in case this process is killed in between


def remove_leftovers() -> None:
    """Remove this user's temporary folders that no running `checks` process has locked."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # the folder is in use, or belongs to another user
            if folder.is_symlink() or not (folder / _MARKER_FILE).is_file():
                continue
            with _lock_folder(folder):
                if folder.stat().st_uid == os.getuid():
                    remove_tree(folder)


def remove_tree(folder: Path) -> None:
    """Remove as much of a folder as possible, even if tests made parts of it read-only. No link is followed."""
    if folder.is_symlink():
        return
    make_accessible(folder)
    for parent, subfolders, _ in os.walk(folder):
        for name in subfolders:
            make_accessible(Path(parent, name))
    shutil.rmtree(folder, ignore_errors=True)


def make_accessible(folder: Path) -> None:
    """Give the owner of a folder permission to list, enter and modify it. Do nothing to a link or a file."""
    with suppress(OSError):
        mode = folder.lstat().st_mode
        if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
            folder.chmod(mode | stat.S_IRWXU)


@contextmanager
def _lock_folder(folder: Path) -> Iterator[None]:
    """Hold an exclusive lock. Raise OSError if another process holds it, or if this system cannot lock folders."""
    if sys.platform == "win32":
        raise OSError("Windows cannot lock a folder")
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
