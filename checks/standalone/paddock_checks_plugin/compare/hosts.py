"""Runs other code in place of the body of a collected test, its *host*, with that test's fixtures set up."""

from __future__ import annotations

import unittest
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any, Callable

import pytest
from _pytest.runner import runtestprotocol  # pytest has no public way to run an item again; rerunfailures uses it too

from .protocol import HostDescription
from .value_source import NoSource, SourceWriter

_MAX_CASES = 24

Body = Callable[[Any, Callable[[], object]], None]
"""It is given the host's item, and a function that runs the host's own body."""


class TestFile:
    """The namespace in which the programs for one test file run."""

    def __init__(self, module: Any) -> None:
        self.writer = SourceWriter(vars(module))
        self._namespace = dict(vars(module))
        self._tried_imports: set[str] = set()

    def namespace(self, imports: dict[str, str]) -> dict[str, Any]:
        """Return a copy of the file's global variables, together with those of `imports` that it does not define."""
        for name, statement in imports.items():
            if name not in self._namespace and statement not in self._tried_imports:
                self._tried_imports.add(statement)
                with suppress(Exception):  # the base may lack the name, and a description may name anything
                    exec(statement, self._namespace)
        return self._namespace

    def spell(self, names: list[str]) -> dict[str, str]:
        """Return the expression by which this file would refer to each `module:name` that exists."""
        spellings = {}
        for full_name in names:
            module_name, _, name = full_name.partition(":")
            with suppress(Exception):
                value = vars(import_module(module_name))[name]
                spellings[full_name] = self.writer.name_of(value, module_name, name)
        return spellings


class Hosts:
    """A pytest plugin, which replaces the function of the item that is being run."""

    def __init__(self) -> None:
        self.items: dict[str, list[Any]] = {}
        """The items of each test function, by the function's ID."""
        self._files: dict[object, TestFile] = {}
        self._body: Body | None = None

    def file_of(self, host: str) -> TestFile:
        module = self.items[host][0].module
        if module not in self._files:
            self._files[module] = TestFile(module)
        return self._files[module]

    def sample_items(self, host: str) -> list[Any]:
        """Return a limited number of the function's parametrized cases, spread evenly over all of them."""
        items = self.items[host]
        return items[:: -(-len(items) // _MAX_CASES)]

    def describe(self, host: str) -> HostDescription:
        first = self.items[host][0]
        cases = [self._parameter_sources(host, item) for item in self.sample_items(host) if hasattr(item, "callspec")]
        is_unittest = first.cls is not None and issubclass(first.cls, unittest.TestCase)
        inherited: list[str] = []
        for mark in first.parent.iter_markers("parametrize"):
            names = mark.args[0] if mark.args else mark.kwargs["argnames"]
            inherited += names.replace(",", " ").split() if isinstance(names, str) else names
        return HostDescription(list(first.fixturenames), cases, is_unittest, inherited)

    def run(self, item: Any, body: Body, is_last_in_its_class: bool) -> None:
        """Set the item up, call `body`, and tear the item down. `body` is not called if the setup fails or skips."""
        self._body = body
        # pytest keeps the fixtures that `nextitem` shares with the item.
        runtestprotocol(item, log=False, nextitem=item.session if is_last_in_its_class else item.parent)
        item._report_sections.clear()  # the captured output of every run would otherwise be kept, and copied

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: Any) -> Iterator[None]:
        original = item.obj
        body = self._body
        assert body is not None

        def replacement(**fixtures: Any) -> None:
            item.obj = original  # in pytest 7, `item.instance` is read from it
            body(item, lambda: original(**fixtures))

        vars(replacement)["__self__"] = item.instance
        if isinstance(item.instance, unittest.TestCase):  # pytest-django calls the method by name, and not `item.obj`
            setattr(item.instance, item.name, replacement)
        item.obj = replacement
        yield
        item.obj = original

    def _parameter_sources(self, host: str, item: Any) -> dict[str, str]:
        sources = {}
        for name, value in item.callspec.params.items():
            with suppress(NoSource):
                sources[name] = self.file_of(host).writer.source(value)
        return sources
