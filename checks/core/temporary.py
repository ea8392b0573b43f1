"""Temporary folders that a later run removes if `checks` was killed before it could do so itself."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = "checks-"
_MARKER = ".paddock-scratch"  # tells our folders from others that have the same prefix


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yields an empty folder. Its parent is locked while it is in use, and the lock ends with the process."""
    parent = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    with ExitStack() as stack:
        stack.callback(remove_tree, parent)
        with suppress(OSError):  # without a lock the folder gets no marker, so that no other run removes it
            stack.enter_context(_locked(parent))
            (parent / _MARKER).touch()
        folder = parent / "w"  # the name is short because the path of a Unix socket is limited to about 100 bytes
        folder.mkdir()
        try:
            yield folder
        finally:
            remove_tree(folder)  # before the marker goes, in case this process is killed meanwhile


def remove_leftovers() -> None:
    """Removes this user's temporary folders that no running `checks` holds."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if (folder / _MARKER).is_file() and not folder.is_symlink():
                with _locked(folder):
                    if folder.stat().st_uid == os.getuid():
                        remove_tree(folder)


def remove_tree(folder: Path) -> None:
    """Removes as much of a folder as it can, even where tests made parts of it read-only. It follows no link."""
    if folder.is_symlink():
        return
    make_accessible(folder)
    for parent, names, _ in os.walk(folder):
        for name in names:
            make_accessible(Path(parent, name))
    shutil.rmtree(folder, ignore_errors=True)


def make_accessible(folder: Path) -> None:
    with suppress(OSError):
        mode = folder.lstat().st_mode
        if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
            folder.chmod(mode | stat.S_IRWXU)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises OSError if another process holds the lock, or if folders cannot be locked here."""
    if sys.platform == "win32":
        raise OSError("Windows cannot lock a folder")
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
