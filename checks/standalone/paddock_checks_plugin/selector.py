"""Removes tests from the project's own collection, when `checks` runs only a part of a suite.

There are two ways to do so. With `only_tests`, a few tests run, as for a retry or a mutant, and collection skips as
much as it can. Otherwise the whole suite is collected, and the tests that `--at-risk` leaves out are then removed and
counted. A run of a whole suite is the second case with nothing to remove.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from inspect import isfunction
from pathlib import Path
from typing import Any

import pytest

from .event_writer import EventWriter
from .protocol import Event, PluginConfig
from .repository_paths import RepositoryPaths


class Selector:
    def __init__(self, config: PluginConfig, paths: RepositoryPaths, events: EventWriter) -> None:
        self._config = config
        self._paths = paths
        self._events = events
        self._excluded_files = set(config.excluded_files)
        self._sorted_only_tests = sorted(config.only_tests)
        self._whole_files = {test for test in config.only_tests if "::" not in test}

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Skip the excluded files, unless they have to be collected. None leaves the decision to pytest."""
        if (
            not self._config.collects_excluded_files
            and self._paths.of_file(str(collection_path)) in self._excluded_files
        ):
            return True
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: object) -> list[Any] | None:
        """Create no items for a function that is not among `only_tests`, which saves parametrizing it."""
        if not self._config.only_tests or not isfunction(obj):
            return None
        names = self._paths.of_node(f"{collector.nodeid}::{name}")
        if names.path in self._whole_files or self._is_prefix_of_wanted_test(names.test_id):
            return None
        return []

    def _is_prefix_of_wanted_test(self, prefix: str) -> bool:
        # In a sorted list, the IDs that start with a prefix come directly after the place where it would be inserted.
        tests = self._sorted_only_tests
        index = bisect_left(tests, prefix)
        return index < len(tests) and tests[index].startswith(prefix)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Iterator[None]:
        yield  # the project's own hooks see the items first
        if self._config.only_tests:
            items[:] = wanted_items(items, self._config.only_tests, self._config.use_given_order, self._paths)
        else:
            collected_count = len(set(items))
            items[:] = self._items_not_deselected(items)
            self._events.emit(Event.DESELECTED, count=collected_count - len(items))

    def _items_not_deselected(self, items: list[Any]) -> list[Any]:
        deselected = self._excluded_files.union(self._config.deselected_tests)
        return [item for item in items if deselected.isdisjoint(self._paths.of_node(item.nodeid))]


def wanted_items(items: list[Any], tests: list[str], use_given_order: bool, paths: RepositoryPaths) -> list[Any]:
    """Return the items that `tests` names by their ID, their function or their file."""
    position_of_name = {name: position for position, name in enumerate(tests)}
    position_of_item = {}
    for item in items:
        positions = [position_of_name[name] for name in paths.of_node(item.nodeid) if name in position_of_name]
        if positions:
            position_of_item[item] = min(positions)
    wanted = [item for item in items if item in position_of_item]
    if use_given_order:
        wanted.sort(key=lambda item: position_of_item[item])
    return wanted
