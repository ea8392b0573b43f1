"""Finds the other names that symbolic links give to the files of a working tree."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from checks.core.paths import is_within


def with_aliases(paths: Sequence[str], top: Path, files: Iterable[str]) -> list[str]:
    """Returns `paths`, followed by every path that leads to one of them through a link among `files`."""
    aliases = []
    for link in sorted(path for path in files if (top / path).is_symlink()):
        resolved = Path(os.path.realpath(top / link))
        if resolved == top or not resolved.is_relative_to(top):
            continue
        target = resolved.relative_to(top).as_posix()
        aliases += [link + path.removeprefix(target) for path in paths if is_within(path, target)]
    return list(dict.fromkeys([*paths, *aliases]))
