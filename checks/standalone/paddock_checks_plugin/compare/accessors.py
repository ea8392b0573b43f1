"""Describes any value by the literals that a test could assert about it, such as `len(x) == 3` or `x.name == "a"`."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from io import IOBase
from itertools import islice
from types import ModuleType
from typing import Any

from .value_source import literal_source

_MAX_ITEMS_OF_ITERATOR = 200
_ITEMS_OF_LONG_SEQUENCE = 10
_MAX_DESCRIBED_ITEMS = 4
_MAX_ATTRIBUTES = 30


def evaluate_lazy_value(value: Any, accessors: list[str]) -> Any:
    """Run a coroutine or an iterator. The accessor that does the same is appended first, in case that raises."""
    inner = accessors[-1]
    if inspect.iscoroutine(value):
        accessors.append(f"asyncio.run({inner})")
        return asyncio.run(value)
    if not isinstance(value, Iterator) or isinstance(value, IOBase):
        return value
    accessors.append(f"list({inner})")
    items = list(islice(value, _MAX_ITEMS_OF_ITERATOR))
    if len(items) < _MAX_ITEMS_OF_ITERATOR:
        return items
    accessors.append(f"list(islice({inner}, {_ITEMS_OF_LONG_SEQUENCE}))")  # the iterator may be endless
    return items[:_ITEMS_OF_LONG_SEQUENCE]


def describe(value: Any, accessor: str, depth: int, found: dict[str, str]) -> None:
    """Add accessors that extend `accessor` to `found`, with their literals. They go at most `depth` levels down."""
    literal = literal_source(value)
    if literal is not None:
        found[accessor] = literal
    elif depth > 0 and not isinstance(value, (ModuleType, IOBase, partial)):
        with suppress(Exception):  # any of the project's special methods may raise
            _describe_parts(value, accessor, depth - 1, found)


def _describe_parts(value: Any, accessor: str, depth: int, found: dict[str, str]) -> None:
    kind: Any = type(value)
    if kind is bytes:
        return
    if kind in (str, list, tuple):  # it is too long for a literal, or it holds objects
        if kind in (list, tuple) and all(map(_has_own_str, value)):
            texts = [str(item) for item in value[: _MAX_ITEMS_OF_ITERATOR + 1]]
            if len(texts) == len(value) and not any(" at 0x" in text for text in texts):
                describe(texts, f"[str(item) for item in {accessor}]", 0, found)
        found[f"len({accessor})"] = str(len(value))
        describe(value[:_ITEMS_OF_LONG_SEQUENCE], f"{accessor}[:{_ITEMS_OF_LONG_SEQUENCE}]", 0, found)
        if kind in (list, tuple):
            for index, item in enumerate(value[:_MAX_DESCRIBED_ITEMS]):
                describe(item, f"{accessor}[{index}]", depth + (kind is list and type(item) is tuple), found)
    elif isinstance(value, Mapping):
        describe(dict(value), f"dict({accessor})", 0, found)
        for key in islice(value, _MAX_ATTRIBUTES if f"dict({accessor})" not in found else 0):
            if literal_source(key):
                describe(value[key], f"{accessor}[{literal_source(key)}]", depth, found)
    elif callable(vars(kind).get("tolist")):  # an array of NumPy or a tensor
        describe(value.tolist(), f"{accessor}.tolist()", 0, found)
    elif not isinstance(value, type) and not inspect.isroutine(value):
        _describe_object(value, accessor, depth, found)
    if kind.__repr__ is not object.__repr__:
        _add_text(repr(value), f"repr({accessor})", found)


def _describe_object(value: Any, accessor: str, depth: int, found: dict[str, str]) -> None:
    if _has_own_str(value):
        _add_text(str(value), f"str({accessor})", found)
    with suppress(Exception):
        if isinstance(value, Collection) and not isinstance(value, (str, Iterator)):
            ordering = "sorted" if isinstance(value, (set, frozenset)) else "list"
            if len(value) <= _MAX_ITEMS_OF_ITERATOR:
                items = sorted(value) if ordering == "sorted" else list(islice(value, _MAX_ITEMS_OF_ITERATOR))
                describe(items, f"{ordering}({accessor})", 0, found)
    for name in _public_attributes(value):
        with suppress(Exception):
            describe(getattr(value, name), f"{accessor}.{name}", depth, found)


def _has_own_str(value: object) -> bool:
    return any("__str__" in vars(cls) for cls in type(value).__mro__[:-1])


def _add_text(text: str, accessor: str, found: dict[str, str]) -> None:
    if " at 0x" not in text:  # an address differs from run to run
        describe(text, accessor, 0, found)


def _public_attributes(value: object) -> list[str]:
    """Return the names of the object's data: its properties, its slots and its instance variables."""
    names: list[str] = []
    for cls in type(value).__mro__:
        names += vars(cls).get("_fields", ()) if isinstance(value, tuple) else ()  # those of a named tuple
        for name, member in vars(cls).items():
            if isinstance(member, (property, cached_property)) or inspect.ismemberdescriptor(member):
                names.append(name)
    with suppress(TypeError):  # the object has only slots
        names += vars(value)
    public_names = [name for name in dict.fromkeys(names) if name.isidentifier() and not name.startswith("_")]
    return public_names[:_MAX_ATTRIBUTES]
