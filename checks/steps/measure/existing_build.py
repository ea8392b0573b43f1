"""Finds what an earlier build of the working tree has left, which both sides of a measurement would share."""

import json
import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from checks.git.repository import Repository

_LIBRARY_SUFFIXES = (".so", ".pyd", ".dylib", ".dll")


def find_built_file(repository: Repository) -> str | None:
    """Return a library or a program that lies among the sources, and that git ignores."""
    for path in repository.ignored():
        file = repository.top / path
        is_program = not file.suffix and not file.name.startswith(".") and os.access(file, os.X_OK)
        if file.is_file() and (is_program or file.suffix in _LIBRARY_SUFFIXES):
            return path
    return None


def find_installed_library(working_tree: Path, package_folders: Sequence[Path]) -> str | None:
    """Return a library that was built from the working tree and installed, as `pip install .` does."""
    for distribution in metadata.distributions(path=[str(folder) for folder in package_folders]):
        origin = urlsplit(json.loads(distribution.read_text("direct_url.json") or "{}").get("url", ""))
        if origin.scheme != "file" or not Path(url2pathname(origin.path)).resolve().is_relative_to(working_tree):
            continue
        for file in distribution.files or ():
            if file.suffix in _LIBRARY_SUFFIXES:
                return str(file)
    return None
