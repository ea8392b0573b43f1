"""Repository paths: forward slashes, relative to the top, and "" for the top itself."""

import posixpath
from collections.abc import Iterable, Iterator
from functools import lru_cache

from pathspec import GitIgnoreSpec


def join_paths(folder: str, path: str) -> str:
    joined = posixpath.normpath(posixpath.join(folder, path))
    return "" if joined == "." else joined


def is_within(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(folder + "/")


def relative_path(path: str, folder: str) -> str:
    return posixpath.relpath("/" + path, "/" + folder)


def parent_folders(path: str) -> Iterator[str]:
    """The folders that hold `path`, nearest first and the top last."""
    while path:
        path = path.rpartition("/")[0]
        yield path


class PathSet:
    """Patterns in .gitignore syntax, read from the folder `root`. They may leave it with `../`."""

    def __init__(self, patterns: Iterable[str], root: str = "") -> None:
        self._spec = _compiled(tuple(patterns), root)

    def __contains__(self, path: str) -> bool:
        return self._spec.match_file(path)


@lru_cache(maxsize=1024)
def _compiled(patterns: tuple[str, ...], root: str) -> GitIgnoreSpec:
    return GitIgnoreSpec.from_lines(_rebased(pattern, root) for pattern in patterns)


def _rebased(pattern: str, root: str) -> str:
    sign, pattern = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
    if "/" not in pattern.rstrip("/") and pattern.rstrip("/") not in (".", ".."):
        pattern = "**/" + pattern
    inside = join_paths(root, pattern.lstrip("/"))
    return f"{sign}/{inside}{'/' if pattern.endswith('/') else ''}" if inside else f"{sign}*"
