"""Observes arcs with `sys.monitoring`, on Python 3.12 and later.

Each code object reports its first call. If it holds no changed line, that event is turned off for good. If it does, it
gets the events from which Python builds the calls of a trace function, so the arcs are those that coverage.py sees.
"""

from __future__ import annotations

import sys
from opcode import opmap
from sys import _getframe
from types import CodeType, FrameType
from typing import Any

from .recording import Recording, TracedFile

_TOOL_ID = 4  # Python reserves 0, 1, 2 and 5 for debuggers, coverage.py, profilers and optimisers; Hypothesis uses 3
_SUSPENSION_OPCODES = (opmap["YIELD_VALUE"], opmap["RESUME"])

_monitoring: Any = vars(sys)["monitoring"]
_events = _monitoring.events
_EVENTS_OF_TRACED_CODE = _events.LINE | _events.PY_RETURN | _events.PY_YIELD | _events.PY_RESUME


class _RunningFrame:
    """A call of a traced code object that is running now, and is not suspended."""

    __slots__ = ("last_line", "traced_file")

    def __init__(self, traced_file: TracedFile, last_line: int) -> None:
        self.traced_file = traced_file
        self.last_line = last_line

    def move_to(self, line: int) -> None:
        self.traced_file[self.last_line, line]  # looking an arc up is what records it
        self.last_line = line


class Monitor:
    """Each `_on_` method is a callback, so the frame that caused its event is `_getframe(1)`."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._frames: dict[FrameType, _RunningFrame] = {}
        # Hashing a code object is slow, so the key is its `id`. The value keeps the code, and so that `id`, alive.
        self._traced_code: dict[int, tuple[CodeType, TracedFile]] = {}

    def start(self) -> bool:
        """Return False if another tool has taken our tool ID."""
        if _monitoring.get_tool(_TOOL_ID) is not None:
            return False
        _monitoring.use_tool_id(_TOOL_ID, "paddock-checks")
        callbacks = {
            _events.PY_START: self._on_start,
            _events.PY_RESUME: self._on_resume,
            _events.PY_THROW: self._on_resume,
            _events.LINE: self._on_line,
            _events.PY_YIELD: self._on_yield,
            _events.PY_RETURN: self._on_return,
            _events.PY_UNWIND: self._on_unwind,
        }
        for event, callback in callbacks.items():
            _monitoring.register_callback(_TOOL_ID, event, callback)
        # The two events about exceptions cannot be limited to some code objects.
        _monitoring.set_events(_TOOL_ID, _events.PY_START | _events.PY_THROW | _events.PY_UNWIND)
        return True

    def _on_start(self, code: CodeType, offset: int) -> object:
        if id(code) not in self._traced_code:
            traced_file = self._recording.find(code.co_filename)
            if traced_file is None or not traced_file.is_traced(code):
                return _monitoring.DISABLE
            self._traced_code[id(code)] = (code, traced_file)
            _monitoring.set_local_events(_TOOL_ID, code, _EVENTS_OF_TRACED_CODE)
        _, traced_file = self._traced_code[id(code)]
        self._frames[_getframe(1)] = _RunningFrame(traced_file, -code.co_firstlineno)
        return None

    def _on_resume(self, code: CodeType, offset: int, exception: BaseException | None = None) -> None:
        if id(code) in self._traced_code:
            _, traced_file = self._traced_code[id(code)]
            frame = _getframe(1)
            self._frames[frame] = _RunningFrame(traced_file, frame.f_lineno or -code.co_firstlineno)

    def _on_line(self, code: CodeType, line: int) -> None:
        running = self._frames.get(_getframe(1))
        if running is not None:
            running.move_to(line)

    def _on_yield(self, code: CodeType, offset: int, value: object) -> None:
        self._frames.pop(_getframe(1), None)

    def _on_return(self, code: CodeType, offset: int, value: object) -> None:
        running = self._frames.pop(_getframe(1), None)
        if running is not None:
            running.move_to(-code.co_firstlineno)

    def _on_unwind(self, code: CodeType, offset: int, exception: BaseException) -> None:
        if not self._frames:
            return
        frame = _getframe(1)
        running = self._frames.pop(frame, None)
        # coverage.py records no exit for a generator that is closed while it is suspended.
        if running is not None and code.co_code[frame.f_lasti] not in _SUSPENSION_OPCODES:
            running.move_to(-code.co_firstlineno)
