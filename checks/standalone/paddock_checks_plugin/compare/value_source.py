"""Writes a run-time value as source code, in the way that a given test file would write it."""

from __future__ import annotations

import builtins
import dataclasses
import datetime
import enum
import math
import pathlib
import sys
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

MAX_SOURCE_LENGTH = 4000
_MAX_ITEMS = 300
_MAX_DEPTH = 6
_MAX_INT_BITS = 2000


class NoSource(Exception):
    """The value cannot be written as a short expression."""


def literal_source(value: object) -> str | None:
    """Return a literal that equals `value`, or None if it holds anything but the basic built-in types."""
    try:
        return _LiteralWriter().source(value)
    except NoSource:
        return None


def is_public(dotted_name: str) -> bool:
    return not any(part.startswith("_") for part in dotted_name.split("."))


def _is_pickle(value: object) -> bool:
    """Nobody can read one, and its bytes differ between versions of Python."""
    return (
        type(value) is bytes
        and value[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
        and value.endswith(b".")
    )


class _LiteralWriter:
    def source(self, value: Any, depth: int = 0) -> str:
        if depth > _MAX_DEPTH or _is_pickle(value):
            raise NoSource
        kind = type(value)
        if (
            value is None
            or kind is bool
            or kind is str
            or kind is bytes
            or (kind is int and value.bit_length() <= _MAX_INT_BITS)
            or (kind is float and math.isfinite(value))
        ):
            text = repr(value)
        elif kind is list or kind is tuple or kind is dict or kind is set:
            text = self._container_source(value, depth + 1)
        else:
            text = self._object_source(value, depth + 1)
        if len(text) > MAX_SOURCE_LENGTH:
            raise NoSource
        return text

    def _container_source(self, value: Any, depth: int) -> str:
        if len(value) > _MAX_ITEMS:
            raise NoSource
        if isinstance(value, dict):
            pairs = [f"{self.source(key, depth)}: {self.source(item, depth)}" for key, item in value.items()]
            return "{" + ", ".join(pairs) + "}"
        items = [self.source(item, depth) for item in value]
        if isinstance(value, list):
            return "[" + ", ".join(items) + "]"
        if isinstance(value, tuple):
            return "(" + ", ".join(items) + ("," if len(items) == 1 else "") + ")"
        return "{" + ", ".join(sorted(items)) + "}" if items else "set()"

    def _object_source(self, value: Any, depth: int) -> str:
        raise NoSource


class SourceWriter(_LiteralWriter):
    """Also writes objects and names, for the test file whose global variables are `namespace`."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self.imports: dict[str, str] = {}
        """The import statement for each name that was written although the file does not define it."""
        self.constructor_calls: dict[int, tuple[object, str]] = {}
        """Objects, each with the call that is known to have made it, by their `id`."""

    def name_of(self, value: Any, module_name: str, qualified_name: str) -> str:
        """Return an expression for a function or class, preferring what the test file imports already."""
        name, dot, rest = qualified_name.partition(".")
        owner = vars(sys.modules[module_name]).get(name) if module_name in sys.modules else None
        if owner is None or "<" in qualified_name or (not rest and owner is not value):
            raise NoSource
        return self._name_in_file(owner, module_name, name) + dot + rest

    def class_source(self, cls: type) -> str:
        """Return an expression for the class, or for its nearest base class that has a public name."""
        for base in cls.__mro__:
            with suppress(NoSource):
                if is_public(base.__qualname__):
                    return self.name_of(base, base.__module__, base.__qualname__)
        return "object"

    def _name_in_file(self, value: object, module_name: str, name: str) -> str:
        if self._namespace.get(name, vars(builtins).get(name)) is value:
            return name
        for alias, candidate in list(self._namespace.items()):
            if candidate is value and alias.isidentifier():
                return alias
        for alias, candidate in list(self._namespace.items()):
            if type(candidate) is ModuleType and alias.isidentifier() and vars(candidate).get(name) is value:
                return f"{alias}.{name}"

        # A package often exports what its private modules define, so the outermost one that has the name is used.
        parts = module_name.split(".")
        packages = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
        exporter = next(package for package in packages if vars(sys.modules.get(package, sys)).get(name) is value)
        if name not in self._namespace and name not in vars(builtins):
            self.imports[name] = f"from {exporter} import {name}"
            return name
        if parts[0] in self._namespace and self._namespace[parts[0]] is not sys.modules.get(parts[0]):
            raise NoSource
        self.imports[parts[0]] = f"import {exporter}"
        return f"{exporter}.{name}"

    def _object_source(self, value: Any, depth: int) -> str:
        try:
            return self._expression_for(value, depth)
        except Exception:  # the project's own `__repr__`, `__eq__` or constructor may raise anything
            raise NoSource from None

    def _expression_for(self, value: Any, depth: int) -> str:
        kind = type(value)
        if id(value) in self.constructor_calls:
            return self.constructor_calls[id(value)][1]
        if kind is float:
            return f"float('{value}')"
        if kind in (range, slice, complex, bytearray):
            return repr(value)
        if kind is frozenset:
            return f"frozenset({self.source(set(value), depth)})"
        if isinstance(value, (type, FunctionType, BuiltinFunctionType)):
            return self.name_of(value, value.__module__, value.__qualname__)
        if isinstance(value, pathlib.Path) and not value.is_absolute():
            return f"{self.name_of(pathlib.Path, 'pathlib', 'Path')}({str(value)!r})"
        if value is datetime.timezone.utc:
            return self.name_of(kind, "datetime", "timezone") + ".utc"

        class_name = self.name_of(kind, kind.__module__, kind.__qualname__)
        if isinstance(value, enum.Enum):
            return f"{class_name}.{value.name}"
        if dataclasses.is_dataclass(value):
            return f"{class_name}({self._dataclass_arguments(value, depth)})"
        if kind in (datetime.datetime, datetime.time) and value.tzinfo:
            naive = self.source(value.replace(tzinfo=None), depth)
            return f"{naive[:-1]}, tzinfo={self.source(value.tzinfo, depth)})"
        return class_name + self._arguments_that_rebuild(value)

    def _dataclass_arguments(self, value: Any, depth: int) -> str:
        arguments = []
        for field in dataclasses.fields(value):
            field_value = getattr(value, field.name)
            if field.init and field_value is not field.default:
                arguments.append(f"{field.name}={self.source(field_value, depth)}")
        return ", ".join(arguments)

    def _arguments_that_rebuild(self, value: Any) -> str:
        """Return an argument list, with its brackets, for which the value's class gives an equal object."""
        _, bracket, arguments_in_repr = repr(value).rstrip(">").partition("(")
        for arguments in (bracket + arguments_in_repr, f"({str(value)!r})"):
            with suppress(Exception):
                if " at 0x" not in arguments and eval(f"cls{arguments}", {"cls": type(value)}) == value:
                    return arguments
        raise NoSource
