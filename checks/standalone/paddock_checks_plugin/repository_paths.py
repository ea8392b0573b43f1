"""Converts file names and pytest's node IDs to the form that `checks` uses, which starts at the repository's top."""

from __future__ import annotations

import os
from os.path import abspath  # imported by name, since tests may monkeypatch `os.path`
from pathlib import Path
from typing import NamedTuple


class TestNames(NamedTuple):
    """The three names by which a list of tests can refer to one test."""

    test_id: str
    """The test with its parameters: `tests/test_a.py::test_b[1]`."""
    function: str
    """The test without its parameters: `tests/test_a.py::test_b`."""
    path: str
    """The test's file: `tests/test_a.py`."""


class RepositoryPaths:
    def __init__(self, repository_top: str, rootdir: Path) -> None:
        self._top_prefix = repository_top + os.sep
        self._rootdir_prefix = str(rootdir) + os.sep
        self._test_file_paths: dict[str, str] = {}  # by the path from the rootdir; this saves time for each test

    def of_file(self, file: str) -> str | None:
        """Return the path of `file` from the top of the repository, or None if the file lies outside it."""
        absolute = abspath(file)  # noqa: PTH100 - `Path.resolve` would follow symbolic links
        if not absolute.startswith(self._top_prefix):
            return None
        return absolute[len(self._top_prefix) :].replace(os.sep, "/")

    def of_node(self, nodeid: str) -> TestNames:
        """Return the names of the test or collector with this node ID."""
        path_from_rootdir, separator, name = nodeid.partition("::")
        path = self._test_file_paths.get(path_from_rootdir)
        if path is None:
            path = self.of_file(self._rootdir_prefix + path_from_rootdir) or path_from_rootdir
            self._test_file_paths[path_from_rootdir] = path
        name_without_parameters = name.partition("[")[0]
        return TestNames(path + separator + name, path + separator + name_without_parameters, path)
