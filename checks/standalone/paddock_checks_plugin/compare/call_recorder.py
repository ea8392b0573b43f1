"""Writes down, as source code, the calls through which a test reaches the changed code."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from . import feedback
from .value_source import SourceWriter

_MAX_CALLS_PER_FUNCTION = 6
_MAX_EXAMINED_CALLS = 2000
_SPECIAL_METHOD_PREFIX = "__"


class CallRecorder:
    """Records each call from test code into the project, and each call of a changed function from anywhere."""

    def __init__(
        self, writer: SourceWriter, changed_functions: Collection[str], is_project_source: Callable[[str], bool]
    ) -> None:
        self._writer = writer
        self._changed_functions = changed_functions
        self._is_project_source = is_project_source
        self._calls_by_function: dict[object, list[str]] = {}
        self._remaining_examinations = _MAX_EXAMINED_CALLS

    @property
    def calls(self) -> list[str]:
        return [call for calls in self._calls_by_function.values() for call in calls]

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keep the calls that are made in the `with` block, unless that block never reaches the changed code."""
        earlier_calls = {function: list(calls) for function, calls in self._calls_by_function.items()}
        feedback.reset()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            self._writer.constructor_calls.clear()
            if not feedback.features:
                self._calls_by_function = earlier_calls

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        if event != "call" or frame.f_back is None or not self._is_project_source(code.co_filename):
            return
        is_entry_point = not self._is_project_source(frame.f_back.f_code.co_filename)
        if not is_entry_point and code.co_name not in self._changed_functions:
            return
        self._remaining_examinations -= 1
        if self._remaining_examinations < 0:
            sys.setprofile(None)
            return
        with suppress(Exception):  # most often, an argument cannot be written as source code
            call = self._call_source(frame)
            calls = self._calls_by_function.setdefault(code, [])
            if call not in calls and len(calls) < _MAX_CALLS_PER_FUNCTION:
                calls.append(call)

    def _call_source(self, frame: FrameType) -> str:
        name = frame.f_code.co_name
        values = frame.f_locals
        function = frame.f_globals.get(name)
        if function is not None and _has_code_of(function, frame):
            callee = self._writer.name_of(function, frame.f_globals["__name__"], name)
            return f"{callee}({self._arguments(function, values, skipped=0)})"

        receiver = values[frame.f_code.co_varnames[0]]
        cls = receiver if isinstance(receiver, type) else type(receiver)
        member = inspect.getattr_static(cls, name)
        if isinstance(member, property):
            return f"{self._writer.source(receiver)}.{name}"
        method = member.__func__ if isinstance(member, (classmethod, staticmethod)) else member
        if not _has_code_of(method, frame):
            raise LookupError(f"{name} is a nested function or an overridden method.")
        arguments = self._arguments(method, values, skipped=1)
        if name in ("__init__", "__new__"):
            call = f"{self._writer.source(cls)}({arguments})"
            if name == "__init__":
                self._writer.constructor_calls[id(receiver)] = (receiver, call)
            return call
        if name.startswith(_SPECIAL_METHOD_PREFIX):
            return self._writer.source(receiver)  # the search applies the operators of changed special methods itself
        return f"{self._writer.source(receiver)}.{name}({arguments})"

    def _arguments(self, function: Any, values: dict[str, Any], skipped: int) -> str:
        """Pass required arguments by position, and optional ones by keyword if they differ from their default."""
        parameters = list(inspect.signature(function).parameters.values())[skipped:]
        has_star_args = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters)
        arguments: list[str] = []
        for parameter in parameters:
            value = values[parameter.name]
            is_required_or_before_star = parameter.default is parameter.empty or has_star_args
            if parameter.kind == parameter.VAR_POSITIONAL:
                arguments += map(self._writer.source, value)
            elif parameter.kind == parameter.VAR_KEYWORD:
                arguments += [f"{key}={self._writer.source(item)}" for key, item in value.items()]
            elif parameter.kind == parameter.POSITIONAL_ONLY or (
                parameter.kind == parameter.POSITIONAL_OR_KEYWORD and is_required_or_before_star
            ):
                arguments.append(self._writer.source(value))
            elif value is not parameter.default:
                arguments.append(f"{parameter.name}={self._writer.source(value)}")
        return ", ".join(arguments)


def _has_code_of(function: Any, frame: FrameType) -> bool:
    unwrapped = inspect.unwrap(function)
    return inspect.isfunction(unwrapped) and unwrapped.__code__ is frame.f_code
