"""A copy of the working tree, in which files can be taken back to the base or edited."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from checks.model.change import ChangedFile
from checks.model.errors import CannotCheck
from checks.model.paths import parents
from checks.sources.git import Repository

_MOST_COPIED_BYTES = 4 << 20  # a larger file is linked


class Scratch:
    """Made when it is first used. Folders that git ignores, and submodules, are linked: no change is in them."""

    def __init__(self, repository: Repository, files: Iterable[str]) -> None:
        self._repository, self._files = repository, frozenset(files)
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._shown: dict[str, bytes | None] = {}

    @cached_property
    def ignored(self) -> list[str]:
        folders = {folder for path in self._files for folder in parents(path)}
        return [path for path in self._repository.ignored() if path not in folders]

    @cached_property
    def top(self) -> Path:
        self._folder = tempfile.TemporaryDirectory(prefix="checks-", ignore_cleanup_errors=True)
        top = Path(self._folder.name).resolve() / self._repository.top.name
        top.mkdir()
        ignored = set(self.ignored)
        for path in (*self._files, *(path for path in ignored if ignored.isdisjoint(parents(path)))):
            self._copy(path, top)
        return top

    @cached_property
    def may_link_code(self) -> bool:
        """Whether a linked folder, other than an environment, may hold Python that the tests import."""
        folders = (self._repository.top / path for path in (*self.ignored, *self._files))
        return any(
            folder.is_dir() and "." not in folder.name and not (folder / "pyvenv.cfg").exists() for folder in folders
        )

    def undone(self, files: Iterable[ChangedFile]) -> dict[str, bytes | None]:
        """What to `show` to take these files back to the base."""
        files = list(files)
        old = [file for file in files if file.old_blob]
        gone = dict.fromkeys(file.path for file in files if file.status in ("added", "renamed"))
        blobs = self._repository.blobs([file.old_blob or "" for file in old])
        return gone | {file.old_path or file.path: blob for file, blob in zip(old, blobs, strict=True)}

    def show(self, edits: Mapping[str, bytes | None]) -> Path:
        """Makes the copy the working tree but for `edits`, in which None stands for no file. Returns its top."""
        top = self.top
        differing = [path for path in {*edits, *self._shown} if edits.get(path, "") != self._shown.get(path, "")]
        for path in differing:
            self._detach(path)
        for path in differing:  # all go before any comes, since a file may take a folder's place
            with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
                (top / path).unlink()
            shutil.rmtree((top / path).parent / "__pycache__", ignore_errors=True)  # its time stamps are too coarse
            for folder in filter(None, parents(path)):
                with suppress(OSError):  # an empty folder would be importable
                    (top / folder).rmdir()
        for path in sorted(differing):  # a link is put back before what lay under it, which is then there already
            if any((top / folder).is_symlink() for folder in parents(path)):
                continue
            if (content := edits.get(path)) is not None:
                (top / path).parent.mkdir(parents=True, exist_ok=True)
                (top / path).write_bytes(content)
                with suppress(OSError):
                    shutil.copymode(self._repository.top / path, top / path)
            elif path not in edits and os.path.lexists(self._repository.top / path):
                self._copy(path, top)
        self._shown = dict(edits)
        return top

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def _detach(self, path: str) -> None:
        """Makes each linked folder above `path` a real one, of links, lest a write reach the user's files."""
        for folder in (self.top / name for name in reversed(list(parents(path))) if name):
            if folder.is_symlink():
                target = folder.resolve()
                folder.unlink()
                folder.mkdir()
                for entry in target.iterdir() if target.is_dir() else ():
                    if entry.name != "__pycache__":
                        (folder / entry.name).symlink_to(entry, entry.is_dir())

    def _copy(self, path: str, top: Path) -> None:
        source, target = self._repository.top / path, top / path
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.is_dir() and not target.is_symlink():  # it stood for a link while a file in it was edited
                shutil.rmtree(target)
            if source.is_symlink():
                real = Path(os.path.realpath(source))
                inside = real.is_relative_to(self._repository.top)
                target.symlink_to(top / real.relative_to(self._repository.top) if inside else real)
            elif source.is_file() and source.stat().st_size <= _MOST_COPIED_BYTES:
                shutil.copy2(source, target)
            else:
                target.symlink_to(source, source.is_dir())
        except (FileNotFoundError, PermissionError):  # the tests could not read it either
            return
        except OSError as error:
            raise CannotCheck(
                f"Cannot copy the working tree to {top}: {error.strerror}.",
                "Point TMPDIR at a folder with room, or pass `--skip analyse proof mutants`.",
            ) from None
