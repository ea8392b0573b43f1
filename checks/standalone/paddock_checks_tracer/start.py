"""Starts the change tracer in this process, with the cheapest exact method that this Python has."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from threading import active_count, current_thread, main_thread
from types import CodeType
from typing import Any

from . import recording as recording_module
from .probes import CannotAddProbes, with_probes
from .recording import CONTEXT_VARIABLE, COVERAGE_SETTINGS_FILE, FOLDER_VARIABLE, Recording

# Source with one of these texts gets no probes. The three libraries compile bytecode and would not understand a probe.
_SIGNS_AGAINST_PROBES = (b"except*", b"import numba", b"from numba", b"import paddle", b"import torch")


def start(start_coverage: Callable[[], Any]) -> None:
    """`start_coverage` starts coverage.py, and returns its `Coverage` object."""
    recording = Recording(os.environ[FOLDER_VARIABLE])
    recording_module.current = recording
    is_cpython = sys.implementation.name == "cpython"
    if is_cpython and hasattr(sys, "monitoring"):
        from .monitoring import Monitor

        if Monitor(recording).start():
            return
    elif is_cpython and sys.version_info[:2] == (3, 11) and all(map(_may_get_probes, recording.paths)):
        _ProbeInstaller(recording, start_coverage).install()
        return
    _fall_back_on_coverage(recording, start_coverage)


def _may_get_probes(path: str) -> bool:
    with open(path, "rb") as file:  # noqa: PTH123 - importing pathlib would slow start-up
        source = file.read()
    return not any(sign in source for sign in _SIGNS_AGAINST_PROBES)


class _ProbeInstaller:
    """Adds probes to the changed modules as they are imported, and notices if one of them runs without probes.

    That happens to a file that is run as a script, and to a module that has its own loader, such as a pytest plugin.
    """

    def __init__(self, recording: Recording, start_coverage: Callable[[], Any]) -> None:
        self._recording = recording
        self._start_coverage = start_coverage
        self._code_with_probes: list[CodeType] = []

    def install(self) -> None:
        original_get_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            code = original_get_code(loader, fullname)  # any bytecode file is written here, and so has no probes
            return self._with_probes(code) if code else None

        def on_audit_event(event: str, args: tuple[Any, ...]) -> None:
            if event == "exec" and isinstance(args[0], CodeType):
                self._before_exec(args[0])

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
        sys.addaudithook(on_audit_event)

    def _with_probes(self, code: CodeType) -> CodeType:
        traced_file = self._recording.find(code.co_filename)
        if traced_file is None:
            return code
        try:
            code = with_probes(code, traced_file)
        except CannotAddProbes:
            return code
        self._code_with_probes.append(code)
        return code

    def _before_exec(self, code: CodeType) -> None:
        if self._recording.fallback or self._recording.find(code.co_filename) is None:
            return
        if any(code is known for known in self._code_with_probes):
            return
        # coverage.py would not trace the threads that exist already, and a running test may undo its trace function.
        is_only_thread = active_count() == 1 and current_thread() is main_thread()
        if is_only_thread and not self._recording.tests_have_started:
            _fall_back_on_coverage(self._recording, self._start_coverage)
        else:
            self._recording.mark_incomplete()


def _fall_back_on_coverage(recording: Recording, start_coverage: Callable[[], Any]) -> None:
    # coverage.py reads these variables as it starts. It would put a context from there before each later one.
    variables = {"COVERAGE_PROCESS_START": recording.folder + os.sep + COVERAGE_SETTINGS_FILE, CONTEXT_VARIABLE: ""}
    original_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        measurement = start_coverage()
        measurement.switch_context(recording.context)
        recording.fallback = measurement
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(original_values)
