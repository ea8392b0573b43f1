"""Packs the files that a build wrote, so that the CI jobs of one run need to build only once."""

import os
import tarfile
from pathlib import Path

from checks.context import RunContext
from checks.core.errors import CannotCheck
from checks.core.policy import Build


def pack_outputs(context: RunContext, build: Build, archive: Path) -> None:
    folder = context.project.folder
    paths: list[Path] = []
    for pattern in build.outputs:
        matches = sorted(folder.glob(pattern))
        if not matches:
            raise CannotCheck(f"The build wrote nothing that matches `{pattern}`.", "Correct `build.outputs`.")
        paths += matches
    with tarfile.open(archive, "w", pax_headers={"commit": context.change.head}) as tar:
        for path in paths:
            tar.add(path, path.relative_to(folder))


def unpack_outputs(context: RunContext, archive: Path) -> None:
    """Each file gets the current time, since a build that is older than the checkout would look stale."""
    folder = context.project.folder
    try:
        with tarfile.open(archive) as tar:
            if tar.pax_headers.get("commit") != context.change.head or context.change.dirty:
                raise CannotCheck(
                    f"{archive} is not a build of this working tree.", "Make it again with `checks build`."
                )
            tar.extractall(folder, filter="data")  # the filter refuses whatever would land outside the folder
            for member in tar.getmembers():
                if member.isfile():
                    os.utime(folder / member.name)
    except tarfile.TarError as error:
        raise CannotCheck(f"Cannot unpack {archive}: {error}.", "Make it again with `checks build`.") from None
