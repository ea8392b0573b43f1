"""What is being checked: a diff, the commits behind it, and the pull request's text."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

FileStatus = Literal["added", "modified", "renamed", "deleted"]


@dataclass(frozen=True)
class Hunk:
    """Lines keep their diff prefix: a space, `+` or `-`."""

    old_start: int
    new_start: int
    lines: tuple[str, ...]

    def numbered_lines(self) -> list[tuple[int | None, int | None, str]]:
        """Each line with its old and its new number, None on the side where it does not exist."""
        old, new, rows = self.old_start, self.new_start, []
        for line in self.lines:
            in_old, in_new = not line.startswith("+"), not line.startswith("-")
            rows.append((old if in_old else None, new if in_new else None, line))
            old += in_old
            new += in_new
        return rows


@dataclass(frozen=True)
class ChangedFile:
    """Paths are relative to the top of the repository, with forward slashes."""

    path: str
    status: FileStatus
    old_path: str | None = None
    hunks: tuple[Hunk, ...] = ()
    old_blob: str | None = None
    untracked: bool = False

    @cached_property
    def added_lines(self) -> dict[int, str]:
        """The text of each added line, by its number in the new file."""
        return {new: line[1:] for hunk in self.hunks for old, new, line in hunk.numbered_lines() if new and old is None}

    @cached_property
    def removed_lines(self) -> list[int]:
        """The numbers of the removed lines in the old file."""
        return [old for hunk in self.hunks for old, new, _ in hunk.numbered_lines() if old and new is None]

    def new_line_number(self, old_line: int) -> int:
        """Where a line of the old file, or the gap that it left, is in the new one."""
        shift = 0
        for hunk in self.hunks:
            for old, new, _ in hunk.numbered_lines():
                if old and old >= old_line:
                    return max(1, old_line + shift)
                shift += (old is None) - (new is None) if hunk.old_start <= old_line else 0
        return max(1, old_line + shift)


@dataclass(frozen=True)
class Commit:
    sha: str
    email: str  # the author's
    subject: str
    body: str


@dataclass(frozen=True)
class Change:
    """The working tree against `merge_base`, which is None when the change is a repository's first commit."""

    base: str
    merge_base: str | None
    head: str
    files: tuple[ChangedFile, ...]
    commits: tuple[Commit, ...] = ()  # oldest first, without merges
    dirty: bool = False  # the working tree differs from `head`
    last_commit: bool = False  # there was nothing to compare, so this is `head` against its parent
    merged_head: str | None = None  # `head` only merges this commit into the base, as GitHub's merge ref does

    @property
    def paths(self) -> list[str]:
        """Every path that the change touches, both names of a rename included."""
        return [path for file in self.files for path in (file.path, file.old_path) if path]


@dataclass(frozen=True)
class PullRequest:
    """None means that the part does not exist yet. An empty body is a description with nothing in it."""

    title: str | None = None
    body: str | None = None
    target: str | None = None
