"""Stops a program that reaches outside its own process, other than to use files in a temporary folder.

The sandbox makes such a program harmless here. But the test that is written from it will run without a sandbox, where
`clean("/")` does what it says. So no outcome of such a program may be used, even if the program swallows the error.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from os.path import realpath  # imported by name, since tests may monkeypatch `os.path`
from typing import Any

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# For each audit event that changes files, the position of each path among its arguments, and of that path's `dir_fd`.
_PATHS_OF_EVENT: dict[str, list[tuple[int, int | None]]] = {
    **{event: [(0, 1)] for event in ("os.remove", "os.rmdir")},
    **{event: [(0, 2)] for event in ("os.mkdir", "os.chmod")},
    **{event: [(0, 3)] for event in ("os.chown", "os.utime")},
    **{event: [(0, None)] for event in ("open", "os.truncate", "shutil.rmtree", "sqlite3.connect")},
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
}
_ALWAYS_FORBIDDEN = (
    *("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.fork", "os.forkpty", "os.kill"),
    *("os.killpg", "socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"),
)
_LISTING_EVENTS = ("os.listdir", "os.scandir")
_HARMLESS_NAMES = (os.devnull, ":memory:")


class SideEffect(BaseException):
    pass


class SideEffectGuard:
    def __init__(self) -> None:
        self._temporary_folder = realpath(tempfile.gettempdir())
        self._is_active = False
        self.was_triggered = False
        sys.addaudithook(self._on_audit_event)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._is_active, self.was_triggered = True, False
        try:
            yield
        finally:
            self._is_active = False

    def _on_audit_event(self, event: str, args: tuple[Any, ...]) -> None:
        if self._is_active and self._is_forbidden(event, args):
            self.was_triggered = True
            raise SideEffect(event)

    def _is_forbidden(self, event: str, args: tuple[Any, ...]) -> bool:
        if event in _LISTING_EVENTS:  # the user's own temporary folder holds other programs' files
            return _resolve(args[0] or ".", None) == self._temporary_folder
        if event not in _PATHS_OF_EVENT:
            return event in _ALWAYS_FORBIDDEN
        if event == "open" and not args[2] & _WRITING_FLAGS:
            return False
        for path_index, folder_index in _PATHS_OF_EVENT[event]:
            path = args[path_index]
            if isinstance(path, int) or path in _HARMLESS_NAMES:  # a descriptor was checked when it was opened
                continue
            file = _resolve(path, None if folder_index is None else args[folder_index])
            is_new_temporary_file = event == "open" and file == self._temporary_folder  # as with `O_TMPFILE`
            is_bytecode = "__pycache__" in file and event in ("open", "os.mkdir", "os.rename")
            if not (file.startswith(self._temporary_folder + os.sep) or is_new_temporary_file or is_bytecode):
                return True
        return False


def _resolve(path: Any, dir_fd: int | None) -> str:
    if isinstance(path, int):
        path, dir_fd = "", path
    folder = "" if dir_fd in (None, -1) else f"/proc/self/fd/{dir_fd}"
    return realpath(os.path.join(folder, os.fsdecode(path)))  # noqa: PTH118
