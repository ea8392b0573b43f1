"""Starts the change tracer in this process, with the cheapest exact method that this Python has."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from . import recording as recording_module
from .recording import CONTEXT_VARIABLE, COVERAGE_SETTINGS_FILE, FOLDER_VARIABLE, Recording

# These libraries translate a function's bytecode and would not understand a probe. A module that imports one gets none.
_BYTECODE_COMPILERS = ("numba", "paddle", "torch")


def start(start_coverage: Callable[[], Any]) -> None:
    """`start_coverage` starts coverage.py, and returns its `Coverage` object."""
    recording = Recording(os.environ[FOLDER_VARIABLE])
    recording_module.current = recording
    is_cpython = sys.implementation.name == "cpython"
    if is_cpython and hasattr(sys, "monitoring"):
        from .monitoring import Monitor

        if Monitor(recording).start():
            return
    imports = _ImportTracer(recording, start_coverage)
    if is_cpython and sys.version_info[:2] == (3, 11):
        imports.add_probes_on_import()

    def on_audit_event(event: str, args: tuple[Any, ...]) -> None:
        if event == "exec" and isinstance(args[0], CodeType):
            imports.before_exec(args[0])

    sys.addaudithook(on_audit_event)


class _ImportTracer:
    """Adds probes to the changed modules as they are imported, and starts coverage.py if one runs without probes.

    That happens on Python 3.10 and earlier, to a file that is run as a script, and to a module that has a loader of its
    own, such as a pytest plugin.
    """

    def __init__(self, recording: Recording, start_coverage: Callable[[], Any]) -> None:
        self._recording = recording
        self._start_coverage = start_coverage
        self._code_with_probes: list[CodeType] = []
        self._has_fallen_back = False

    def add_probes_on_import(self) -> None:
        original_get_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            code = original_get_code(loader, fullname)  # any bytecode file is written here, and so has no probes
            return self._with_probes(code) if code else None

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]

    def _with_probes(self, code: CodeType) -> CodeType:
        traced_file = self._recording.find(code.co_filename)
        if traced_file is None or any(name.partition(".")[0] in _BYTECODE_COMPILERS for name in code.co_names):
            return code
        from .probes import CannotAddProbes, with_probes  # most processes import no changed module

        try:
            code = with_probes(code, traced_file)
        except CannotAddProbes:
            return code
        self._code_with_probes.append(code)
        return code

    def before_exec(self, code: CodeType) -> None:
        if self._has_fallen_back or self._recording.find(code.co_filename) is None:
            return
        if not any(code is known for known in self._code_with_probes):
            self._has_fallen_back = True
            self._fall_back_on_coverage()

    def _fall_back_on_coverage(self) -> None:
        # coverage.py reads these variables as it starts. It would put a context from there before each later one.
        variables = {
            "COVERAGE_PROCESS_START": self._recording.folder + os.sep + COVERAGE_SETTINGS_FILE,
            CONTEXT_VARIABLE: "",
        }
        original_values = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            measurement = self._start_coverage()
            measurement.switch_context(self._recording.context)
            self._recording.fallback = measurement
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(original_values)
