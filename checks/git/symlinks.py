"""Finds the other names that symbolic links give to the files of a working tree."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from checks.core.paths import is_within


def with_aliases(paths: Sequence[str], top: Path, files: Iterable[str]) -> list[str]:
    """Return `paths`, followed by every path that leads to one of them through a symbolic link among `files`.

    For example, if `current` links to `v2`, then `current/api.py` is an alias of `v2/api.py`. All paths are relative to
    `top`, which is the top folder of the working tree.
    """
    links = sorted(path for path in files if (top / path).is_symlink())
    aliases = []
    for link in links:
        resolved = Path(os.path.realpath(top / link))
        if resolved == top or not resolved.is_relative_to(top):
            continue
        target = resolved.relative_to(top).as_posix()
        aliases += [link + path.removeprefix(target) for path in paths if is_within(path, target)]
    return list(dict.fromkeys([*paths, *aliases]))
