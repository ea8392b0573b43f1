"""Collects the arcs that one process executes, and appends them to a file that all processes of a run share."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from json import dumps, loads  # imported by name, since tests may monkeypatch the `json` module
from types import CodeType
from typing import Any

FOLDER_VARIABLE = "PADDOCK_CHECKS_TRACER"
"""This environment variable turns the tracer on. It names the folder that holds the files below."""
CONTEXT_VARIABLE = "PADDOCK_CHECKS_CONTEXT"
"""This environment variable tells a child process which test it belongs to."""
LINES_FILE = "lines-to-trace.json"
"""The tracer's input: the line numbers to trace, by the absolute path of their file."""
ARCS_FILE = "arcs.jsonl"
"""The tracer's output. Each line is `[context, absolute path, arcs]`, where a context is usually the ID of a test."""
INCOMPLETE_FILE = "incomplete"
"""The tracer creates this file if a changed file ran unobserved. coverage.py must then measure another run."""
COVERAGE_SETTINGS_FILE = "coveragerc"
"""The settings for coverage.py, in case the tracer has to fall back on it."""

_APPEND_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_MAX_PENDING_CONTEXTS = 1000  # bounds the memory that a very large suite needs
# `os` only re-exports this built-in module. Tests often monkeypatch `os`, and fake file systems replace it.
_system: Any = sys.modules[os.name]

current: Recording | None = None
"""The recording of this process, if the tracer is on."""


class TracedFile(dict):  # type: ignore[type-arg]
    """A changed source file, as the set of its arcs that ran in the current context.

    Evaluating `traced_file[start, end]` records an arc. That runs no Python code unless the arc is new to the context.
    As in coverage.py, -N stands for the entry or the exit of the code object that starts on line N.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]  # a probe holds this object among its code's constants

    def __init__(self, path: str, lines: set[int], recording: Recording | None) -> None:
        self.path = path
        self.lines = lines
        self._recording = recording

    def __missing__(self, arc: tuple[int, int]) -> None:
        if self._recording:
            self._recording.add(self.path, arc)
        self[arc] = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Let cloudpickle send a function with probes to another process, which then records its arcs."""
        return _traced_file_of_this_process, (self.path,)

    def is_traced(self, code: CodeType) -> bool:
        """Return whether one of the code object's own instructions, and not those of a nested one, is on our lines."""
        return any(line in self.lines for _, _, line in code.co_lines())


def _traced_file_of_this_process(path: str) -> TracedFile:
    traced_file = current.find(path) if current else None
    return TracedFile(path, set(), None) if traced_file is None else traced_file


class Recording:
    """An arc is written as soon as it first runs, so that coverage is complete however the process ends.

    The same arc in later contexts says only which tests run it. Those records are written in batches.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.context = os.environ.get(CONTEXT_VARIABLE, "")
        self.fallback: Any = None
        """The `Coverage` object, if this process had to fall back on coverage.py."""
        self.tests_have_started = False
        # Tests may replace `os.sep`, so these are joined now.
        self._arcs_file = folder + os.sep + ARCS_FILE
        self._incomplete_file = folder + os.sep + INCOMPLETE_FILE
        self._written: set[tuple[str, tuple[int, int]]] = set()
        self._pending: dict[tuple[str, str], list[tuple[int, int]]] = {}  # by context and path

        # A file is recognised by its inode, since it may be imported through a symbolic link or a relative path.
        self._files_by_inode: dict[tuple[int, int] | None, TracedFile] = {}
        self._files_by_name: dict[str, TracedFile | None] = {}
        with open(folder + os.sep + LINES_FILE, "rb") as file:  # noqa: PTH123 - importing pathlib would slow start-up
            for path, lines in loads(file.read()).items():
                self._files_by_inode[_inode(path)] = TracedFile(path, set(lines), self)
        self._files_by_inode.pop(None, None)
        # Its path counts too, since a test may generate the file again, which gives it another inode.
        self.paths = [traced_file.path for traced_file in self._files_by_inode.values()]
        self._files_by_name.update(zip(self.paths, self._files_by_inode.values()))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_again)

    def find(self, file_name: str) -> TracedFile | None:
        """Return the traced file that a code object's `co_filename` refers to, if it is one."""
        if file_name not in self._files_by_name:
            self._files_by_name[file_name] = self._files_by_inode.get(_inode(file_name))
        return self._files_by_name[file_name]

    def add(self, path: str, arc: tuple[int, int]) -> None:
        if (path, arc) in self._written:
            self._pending.setdefault((self.context, path), []).append(arc)
        elif self._write(self.context, path, [arc]):
            self._written.add((path, arc))

    def switch_context(self, context: str) -> None:
        """Label the arcs that run from now on with `context`. This does what coverage.py's method of that name does."""
        self.context = context
        for traced_file in self._files_by_inode.values():
            traced_file.clear()
        if len(self._pending) >= _MAX_PENDING_CONTEXTS:
            self.flush()
        if self.fallback:
            self.fallback.switch_context(context)

    def mark_incomplete(self) -> None:
        with suppress(OSError):  # the process may have outlived the run, and so its folder
            _system.close(_system.open(self._incomplete_file, _APPEND_FLAGS, 0o666))

    def flush(self) -> None:
        pending, self._pending = self._pending, {}
        for (context, path), arcs in pending.copy().items():  # another thread may still be adding to it
            self._write(context, path, arcs)

    def _start_again(self) -> None:
        """Make a forked child write each of its arcs at once, since it will never flush."""
        self._written.clear()
        self._pending.clear()
        for traced_file in self._files_by_inode.values():
            traced_file.clear()

    def _write(self, context: str, path: str, arcs: list[tuple[int, int]]) -> bool:
        """Append a record, or else keep it for the next flush. One write keeps the lines of several processes apart.

        The file is not kept open, because a test may close every descriptor and then reuse its number.
        """
        try:
            descriptor = _system.open(self._arcs_file, _APPEND_FLAGS, 0o666)
            try:
                _system.write(descriptor, dumps([context, path, arcs]).encode() + b"\n")
            finally:
                _system.close(descriptor)
        except OSError:  # for example, the test has used up the descriptors
            self._pending.setdefault((context, path), []).extend(arcs)
            return False
        return True


def _inode(path: str) -> tuple[int, int] | None:
    """Return what identifies a file on this machine, or None for a name such as `<string>`."""
    try:
        status = _system.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
