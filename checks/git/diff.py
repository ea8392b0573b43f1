"""Compares the working tree, including its untracked files, with a commit. Nothing in `.git` is modified."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from checks.core.change import ChangedFile
from checks.core.languages import language_of
from checks.core.temporary import temporary_folder
from checks.git.diff_parser import FileDiff, parse_diff
from checks.git.repository import Repository

MAX_UNTRACKED_BYTES = 10 * 1024**2  # a larger untracked file is listed as added, but its lines are not read
IGNORE_SUBMODULES = "--ignore-submodules=untracked"  # a submodule with an edited file still counts as changed

# The user's git settings must not change the result, or make git write files or run hooks. These override them.
_CONFIG_OVERRIDES = {
    "core.splitIndex": "false",
    "core.fsmonitor": "false",
    "core.hooksPath": os.devnull,
    "core.safecrlf": "false",
    "diff.autoRefreshIndex": "true",
    "diff.suppressBlankEmpty": "false",
}
_DIFF_OPTIONS = (
    # The format that `parse_diff` reads.
    "--raw",
    "-z",
    "--no-abbrev",
    "--patch",
    "--no-color",
    "--no-relative",
    "--src-prefix=a/",
    "--dst-prefix=b/",
    f"-O{os.devnull}",  # no custom order of files
    # The files' real content.
    "--no-ext-diff",
    "--no-textconv",
    IGNORE_SUBMODULES,
    "--submodule=short",
    # The same hunks and renames on every machine.
    "--unified=3",
    "--inter-hunk-context=0",
    "--diff-algorithm=myers",
    "--indent-heuristic",
    "--find-renames=50%",
    "-l2000",  # the most files among which git looks for renames
)


class WorkingTree:
    """The working tree, as git sees it through a temporary copy of the index that also lists the untracked files."""

    def __init__(self, repository: Repository, index_copy: Path, untracked: Collection[str]) -> None:
        self._repository = repository
        self._index_copy = index_copy
        self._untracked = set(untracked)
        self._too_large = {path for path in untracked if (repository.top / path).lstat().st_size > MAX_UNTRACKED_BYTES}
        self._add_to_index_copy(self._untracked - self._too_large)

    def paths_differing_from(self, commit: str) -> list[str]:
        """Return the sorted paths of the files that differ from `commit`, including the untracked ones."""
        options = ("--name-only", "-z", "--no-relative", "--no-renames", IGNORE_SUBMODULES)
        output = self._git("diff", *options, commit, "--")
        return sorted(self._untracked.union(os.fsdecode(output).split("\0")[:-1]))

    def changes_since(self, commit: str | None) -> tuple[ChangedFile, ...]:
        """Return the files that differ from `commit`, sorted by path. If `commit` is None, every file is new."""
        base = commit or self._empty_object_id("tree")
        files = {path: ChangedFile(path, "added") for path in self._too_large}
        code_treated_as_binary = []
        for diff in self._diff(base):
            file = diff.file
            files[file.path] = file
            if diff.is_binary and language_of(file.path):
                code_treated_as_binary += [file.path, file.old_path or file.path]

        # A git attribute such as `*.py -diff` must not hide changed code.
        if code_treated_as_binary:
            for diff in self._diff(base, "--text", paths=code_treated_as_binary):
                files[diff.file.path] = diff.file
        return tuple(replace(files[path], untracked=path in self._untracked) for path in sorted(files))

    def _add_to_index_copy(self, paths: Collection[str]) -> None:
        # `git add` would write each file to the object store. These entries name the empty blob instead. They have no
        # timestamp, so they never look up to date, and git reads the real files.
        if not paths:
            return
        empty_blob = self._empty_object_id("blob")
        entries = "".join(f"100644 {empty_blob}\t{path}\0" for path in sorted(paths))
        self._git("update-index", "-z", "--index-info", stdin=os.fsencode(entries))

    def _empty_object_id(self, object_type: str) -> str:
        """Return the ID of the empty blob or tree, which depends on the repository's hash function."""
        return self._repository.run("hash-object", "-t", object_type, "--stdin").decode().strip()

    def _diff(self, base: str, *options: str, paths: Collection[str] = ()) -> list[FileDiff]:
        return parse_diff(self._git("diff", *_DIFF_OPTIONS, *options, base, "--", *paths))

    def _git(self, *args: str, stdin: bytes = b"") -> bytes:
        config_options = []
        for name, value in _CONFIG_OVERRIDES.items():
            config_options += ["-c", f"{name}={value}"]
        return self._repository.run(*config_options, *args, stdin=stdin, env={"GIT_INDEX_FILE": str(self._index_copy)})


@contextmanager
def open_working_tree(repository: Repository, ignore: Collection[str] = ()) -> Iterator[WorkingTree]:
    """Yield the working tree. `ignore` names untracked files to leave out, such as the command's own input."""
    with temporary_folder() as folder:
        index_copy = folder / "index"
        if repository.index.exists():
            # The copy keeps the modification time, which git uses to decide whether it can trust each entry.
            shutil.copy2(repository.index, index_copy)
        untracked = [path for path in repository.untracked if path not in ignore]
        yield WorkingTree(repository, index_copy, untracked)
