"""The working tree's difference from a commit, read without touching the index or the object store."""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from checks.core.change import ChangedFile, FileStatus, Hunk
from checks.core.languages import language_of
from checks.core.temporary import temporary_folder
from checks.git.repository import Repository

MAX_UNTRACKED_BYTES = 10 << 20  # a larger untracked file is listed, but not read
IGNORE_SUBMODULES = "--ignore-submodules=untracked"  # a submodule with an edited file counts as changed

# Each of these undoes a setting of the user's that would change the result.
_CONFIG = (
    *("-c", "core.splitIndex=false", "-c", "core.fsmonitor=false", "-c", f"core.hooksPath={os.devnull}"),
    *("-c", "core.safecrlf=false", "-c", "diff.autoRefreshIndex=true", "-c", "diff.suppressBlankEmpty=false"),
)
_OPTIONS = (
    *("--raw", "-z", "--no-abbrev", "--patch", "--unified=3", "--inter-hunk-context=0", "--no-color", "--no-relative"),
    *("--no-ext-diff", "--no-textconv", "--find-renames=50%", "-l2000", "--diff-algorithm=myers", f"-O{os.devnull}"),
    *("--indent-heuristic", IGNORE_SUBMODULES, "--submodule=short", "--src-prefix=a/", "--dst-prefix=b/"),
)
_STATUS: dict[bytes, FileStatus] = {b"A": "added", b"D": "deleted", b"R": "renamed"}
_RECORD = re.compile(rb":(\d+) (\d+) (\w+) \w+ (?:R\d+\0([^\0]+)|([A-Z]))\0([^\0]+)\0")
_HUNK = re.compile(r"^@@ -(\d+)\S* \+(\d+).*\n", re.MULTILINE)
_REGULAR = b"100"  # the start of an ordinary file's mode; links and submodules have no lines


class WorkingTree:
    """The working tree, seen through a private index that also lists the untracked files."""

    def __init__(self, repository: Repository, index: Path, untracked: list[str]) -> None:
        self._repository = repository
        self._env = {"GIT_INDEX_FILE": str(index)}
        self._untracked = set(untracked)
        self._unread = {path for path in untracked if (repository.top / path).lstat().st_size > MAX_UNTRACKED_BYTES}
        if listed := self._untracked - self._unread:
            # An entry with no time stamp never looks up to date, so git reads the file and needs no object for it.
            blob = repository.run("hash-object", "--stdin").strip()
            entries = b"".join(b"100644 %s\t%s\0" % (blob, os.fsencode(path)) for path in sorted(listed))
            self._git("update-index", "-z", "--index-info", stdin=entries)

    def differs_from(self, commit: str) -> bool:
        return bool(self._untracked or self._git("diff", "--name-only", IGNORE_SUBMODULES, commit, "--"))

    def changes_since(self, commit: str | None) -> tuple[ChangedFile, ...]:
        tree = commit or self._repository.run("hash-object", "-t", "tree", "--stdin").decode().strip()
        files = {path: ChangedFile(path, "added") for path in self._unread}
        hidden = []
        for file, binary in _parse(self._git("diff", *_OPTIONS, tree, "--")):
            files[file.path] = file
            if binary and language_of(file.path):
                hidden += [file.path, file.old_path or file.path]
        if hidden:  # an attribute such as `*.py -diff` must not hide changed code
            files |= {
                file.path: file for file, _ in _parse(self._git("diff", *_OPTIONS, "--text", tree, "--", *hidden))
            }
        return tuple(replace(file, untracked=path in self._untracked) for path, file in sorted(files.items()))

    def _git(self, *args: str, stdin: bytes = b"") -> bytes:
        return self._repository.run(*_CONFIG, *args, stdin=stdin, env=self._env)


@contextmanager
def working_tree(repository: Repository, ignore: Collection[str] = ()) -> Iterator[WorkingTree]:
    """`ignore` names untracked files that are not part of the work, such as the command's own input."""
    with temporary_folder() as folder:
        index = folder / "index"
        if repository.index.exists():
            shutil.copy2(repository.index, index)  # git compares each entry's time with the index's own
        yield WorkingTree(repository, index, [path for path in repository.untracked if path not in ignore])


def _parse(output: bytes) -> Iterator[tuple[ChangedFile, bool]]:
    """Names come from the raw records and lines from the patches, which follow in the same order."""
    records, at = [], 0
    while record := _RECORD.match(output, at):
        records.append(record.groups())
        at = record.end()
    sections = ("\n" + output[at + 1 :].decode(errors="replace").removesuffix("\n")).split("\ndiff --git ")[1:]
    # A file that changes its type, say into a link, has two sections under one header.
    patches = [list(group)[-1] for _, group in groupby(sections, key=lambda section: section.partition("\n")[0])]
    for (old_mode, new_mode, old_blob, old_path, letter, path), patch in zip(records, patches, strict=True):
        status = _STATUS.get(letter or b"R", "modified")
        has_lines = (old_mode if status == "deleted" else new_mode).startswith(_REGULAR)
        file = ChangedFile(
            os.fsdecode(path),
            status,
            os.fsdecode(old_path) if old_path else None,
            _hunks(patch) if has_lines else (),
            old_blob.decode() if old_mode.startswith(_REGULAR) else None,
        )
        yield file, "\nBinary files " in patch


def _hunks(patch: str) -> tuple[Hunk, ...]:
    _, *parts = _HUNK.split(patch)
    return tuple(
        # A line that starts with a backslash only remarks on a missing final newline.
        Hunk(int(old), int(new), tuple(line.rstrip("\r") for line in body.split("\n") if line and line[0] != "\\"))
        for old, new, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    )
