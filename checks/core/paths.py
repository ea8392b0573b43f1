"""Works with repository paths.

A repository path is a string with forward slashes that is relative to the repository's top-level folder, as git prints
it. The empty string stands for the top-level folder itself.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from pathspec import GitIgnoreSpec

_GLOB_CHARACTER = re.compile(r"[][*?\\]")


def join_paths(folder: str, path: str) -> str:
    """Return `path` inside `folder`, with `.` and `..` resolved."""
    joined = posixpath.normpath(posixpath.join(folder, path))
    return "" if joined == "." else joined


def is_within(path: str, folder: str) -> bool:
    """Return whether `path` is `folder` itself or lies anywhere below it."""
    return not folder or path == folder or path.startswith(folder + "/")


def relative_path(path: str, folder: str) -> str:
    """Return `path` relative to `folder`."""
    # With the leading slashes, `relpath` accepts the empty path and does not look at the current directory.
    return posixpath.relpath("/" + path, "/" + folder)


def parent_folders(path: str) -> Iterator[str]:
    """Yield the folders that contain `path`: `a/b`, `a` and the empty string for `a/b/c.py`."""
    while path:
        path = path.rpartition("/")[0]
        yield path


class PathSet:
    """The repository paths that match some patterns, which are read like a .gitignore file in the folder `root`.

    Unlike in .gitignore, a pattern may leave its folder with `../`. A malformed pattern raises ValueError.
    """

    def __init__(self, patterns: Iterable[str], root: str = "") -> None:
        self._spec = _compile_patterns(tuple(patterns), root)

    def __contains__(self, path: str) -> bool:
        return self._spec.match_file(path)


@lru_cache(maxsize=1024)
def _compile_patterns(patterns: tuple[str, ...], root: str) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(_anchor_at_top(pattern, root) for pattern in patterns)
    except re.error as error:  # pathspec does not check ranges such as `[z-a]` itself
        raise ValueError(f"it is not a valid path pattern: {error.msg}") from None


def _anchor_at_top(pattern: str, root: str) -> str:
    """Make a pattern that is relative to `root` relative to the top: `*.sql` becomes `/root/**/*.sql`."""
    negation = "!" if pattern.startswith("!") else ""
    pattern = pattern.removeprefix("!")
    folders_only = "/" if pattern.endswith("/") else ""

    name = pattern.rstrip("/")
    if "/" not in name and name not in (".", ".."):  # git matches such a pattern at any depth
        pattern = "**/" + pattern
    literal_root = _GLOB_CHARACTER.sub(r"\\\g<0>", root)  # a folder may have a name such as `app[1]`
    anchored = join_paths(literal_root, pattern.lstrip("/"))
    if not anchored:  # the pattern names the whole repository
        return f"{negation}*"
    return f"{negation}/{anchored}{folders_only}"
