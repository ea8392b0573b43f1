"""Packs the files that a build wrote, so that the CI jobs of one run need to build only once."""

import os
import tarfile
from pathlib import Path

from checks.context import RunContext
from checks.core.errors import CannotCheck
from checks.core.hashing import short_hash
from checks.core.policy import Build


def pack_outputs(context: RunContext, build: Build, archive: Path) -> None:
    folder = context.project.folder
    paths: list[Path] = []
    for pattern in build.outputs:
        matches = sorted(folder.glob(pattern))
        if not matches:
            raise CannotCheck(f"The build wrote nothing that matches `{pattern}`.", "Correct `build.outputs`.")
        paths += matches
    with tarfile.open(archive, "w", pax_headers={"commit": _fingerprint(context)}) as tar:
        for path in paths:
            tar.add(path, path.relative_to(folder))


def unpack_outputs(context: RunContext, archive: Path) -> bool:
    """Return False if the archive is missing, is of another commit, or cannot be unpacked safely."""
    folder = context.project.folder
    try:
        with tarfile.open(archive) as tar:
            if tar.pax_headers.get("commit") != _fingerprint(context):
                return False
            tar.extractall(folder, filter="data")  # the filter refuses whatever would land outside the folder
            for member in tar.getmembers():
                if member.isfile():
                    os.utime(folder / member.name)  # a build that is older than the checkout would look stale
    except (tarfile.TarError, FileNotFoundError):
        return False
    return True


def _fingerprint(context: RunContext) -> str:
    """Untracked files do not count, since installing a project may leave some."""
    return short_hash(context.change.head, context.repository.run("diff-index", "--patch", "--binary", "HEAD").hex())
