"""The change that is being checked: its diff, its commits, and the text of its pull request."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

FileStatus = Literal["added", "modified", "renamed", "deleted"]


class DiffLine(NamedTuple):
    """One line of a hunk, with its line number in each version of the file."""

    old_number: int | None
    """None for an added line."""
    new_number: int | None
    """None for a removed line."""
    text: str
    """The line with its diff prefix."""


@dataclass(frozen=True)
class Hunk:
    """One hunk of a unified diff. Each line keeps its prefix: a space, `+` or `-`."""

    old_start: int
    new_start: int
    lines: tuple[str, ...]

    def numbered_lines(self) -> list[DiffLine]:
        old_number, new_number = self.old_start, self.new_start
        numbered = []
        for line in self.lines:
            if line.startswith("+"):
                numbered.append(DiffLine(None, new_number, line))
                new_number += 1
            elif line.startswith("-"):
                numbered.append(DiffLine(old_number, None, line))
                old_number += 1
            else:
                numbered.append(DiffLine(old_number, new_number, line))
                old_number += 1
                new_number += 1
        return numbered


@dataclass(frozen=True)
class ChangedFile:
    """One file of the diff. Paths are relative to the top of the repository, with forward slashes."""

    path: str
    status: FileStatus
    old_path: str | None = None
    """The path before a rename."""
    hunks: tuple[Hunk, ...] = ()
    old_blob: str | None = None
    """The git object ID of the file's content at the merge base. None for a new file, a link or a submodule."""
    untracked: bool = False

    @cached_property
    def added_lines(self) -> dict[int, str]:
        """The text of each added line, by its number in the new file."""
        added = {}
        for hunk in self.hunks:
            for line in hunk.numbered_lines():
                if line.old_number is None and line.new_number:
                    added[line.new_number] = line.text[1:]
        return added

    @cached_property
    def removed_lines(self) -> list[int]:
        """The numbers of the removed lines in the old file."""
        removed = []
        for hunk in self.hunks:
            for line in hunk.numbered_lines():
                if line.new_number is None and line.old_number:
                    removed.append(line.old_number)
        return removed

    def new_line_number(self, old_line: int) -> int:
        """Return where a line of the old file is in the new file. For a removed line, return where it used to be."""
        shift = 0  # the lines added minus the lines removed, above `old_line`
        for hunk in self.hunks:
            if hunk.old_start > old_line:
                break
            for line in hunk.numbered_lines():
                if line.old_number is None:
                    shift += 1
                elif line.old_number >= old_line:
                    break
                elif line.new_number is None:
                    shift -= 1
        return max(1, old_line + shift)


@dataclass(frozen=True)
class Commit:
    sha: str
    email: str
    """The author's address."""
    subject: str
    body: str


@dataclass(frozen=True)
class Change:
    """The difference between the working tree and the merge base of `head` and `base`."""

    base: str
    """The branch or commit that the change is compared with, as the user would name it."""
    merge_base: str | None
    """None if the change is the repository's first commit."""
    head: str
    files: tuple[ChangedFile, ...]
    commits: tuple[Commit, ...] = ()
    """The commits since the merge base, oldest first and without merge commits."""
    dirty: bool = False
    """True if the working tree has uncommitted changes, which are then part of the change."""
    last_commit: bool = False
    """True if the working tree equals the base. The change is then the commit `head`, compared with its parent."""
    merged_head: str | None = None
    """Set if `head` only merges this commit into the base, as GitHub's `refs/pull/N/merge` does."""
    uncommitted: tuple[str, ...] = ()
    """The tracked files with uncommitted edits, and the untracked source files."""

    @property
    def paths(self) -> list[str]:
        """Every path that the change touches, including both names of a renamed file."""
        paths = []
        for file in self.files:
            paths.append(file.path)
            if file.old_path:
                paths.append(file.old_path)
        return paths


@dataclass(frozen=True)
class PullRequest:
    """The text of a pull request. A field is None if it is unknown, as it is before the pull request is opened."""

    title: str | None = None
    body: str | None = None
    """The description. An empty string is a description that the author left empty."""
    target: str | None = None
    """The branch that the pull request will be merged into."""
