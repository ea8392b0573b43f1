"""Matches the file names in a coverage report, which may come from another machine, to the repository's files."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from checks.model.paths import join
from checks.model.project import Project

_OUTSIDE = re.compile(r"/|\w:/|\.\./")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")


class FileMatcher:
    def __init__(self, project: Project) -> None:
        self._files = project.files
        self._top = project.top.as_posix() + "/"
        self._roots = tuple(dict.fromkeys([project.root, *project.source_roots]))

    def candidates(self, name: str, report_roots: Sequence[str] = ()) -> list[str]:
        """The files that `name` may mean: by source root first, then by suffix. More than one is an ambiguity."""
        name = _clean(name)
        full = [_clean(posixpath.join(_clean(root), name)) for root in report_roots if not _OUTSIDE.match(name)]
        for names in (full, [name]):
            if found := sorted({path for each in names for path in self._placed(each)}):
                return found
        return [] if _OUTSIDE.match(name) else self._by_suffix.get(name, [])

    def _placed(self, name: str) -> list[str]:
        if name.startswith(self._top) and (inside := name.removeprefix(self._top)) in self._files:
            return [inside]
        if installed := _INSTALLED.match("/" + name):  # only a whole import path can be one of ours
            tail = ("/" + name)[installed.end() :]
            return self._rooted(tail) or (self._by_suffix.get(tail, []) if "/" in tail else [])
        # A bare file name says too little, unless the folders before it were plainly another machine's.
        for tail in _tails(name):
            if (tail == name or "/" in tail or _OUTSIDE.match(name)) and (found := self._rooted(tail)):
                return found
        return []

    def _rooted(self, name: str) -> list[str]:
        if (path := join(self._roots[0], name)) in self._files:
            return [path]
        if name in self._files:
            return [name]
        return [path for root in self._roots[1:] if (path := join(root, name)) in self._files]

    @cached_property
    def _by_suffix(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in sorted(self._files):
            for tail in _tails(path):
                index[tail].append(path)
        return index


def _clean(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _tails(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.partition("/")[2]
