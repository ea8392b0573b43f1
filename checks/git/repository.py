"""Runs git in one repository."""

import os
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from checks.core.errors import CannotCheck
from checks.core.paths import PathSet, parent_folders

# What Python's tools leave behind. It is no part of anyone's work, even where no .gitignore says so.
_LITTER = (
    "__pycache__/",
    "*.py[co]",
    "*.egg-info/",
    ".*_cache/",
    ".hypothesis/",
    ".coverage",
    ".coverage.*",
    ".DS_Store",
)
_PINNED = {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "GIT_LITERAL_PATHSPECS": "1", "LC_ALL": "C"}
_UNSET = ("GIT_DIFF_OPTS", "GIT_GLOB_PATHSPECS", "GIT_NOGLOB_PATHSPECS", "GIT_ICASE_PATHSPECS")


class NoRepository(CannotCheck):
    pass


def _git(
    folder: Path, args: tuple[str, ...], stdin: bytes = b"", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[bytes]:
    inherited = {name: value for name, value in os.environ.items() if name not in _UNSET}
    try:
        return subprocess.run(
            ["git", *args], cwd=folder, input=stdin, capture_output=True, env={**inherited, **_PINNED, **(env or {})}
        )
    except FileNotFoundError:
        raise NoRepository("git is not installed.", "Install git 2.31 or later and put it on PATH.") from None


@dataclass(frozen=True)
class Repository:
    top: Path
    common_dir: Path  # the git folder that all work trees share
    index: Path
    shallow: bool

    @classmethod
    def containing(cls, folder: Path) -> "Repository":
        questions = ("--show-toplevel", "--git-common-dir", "--git-path", "index", "--is-shallow-repository")
        done = _git(folder, ("rev-parse", "--path-format=absolute", *questions))
        said = done.stderr.decode(errors="replace").strip()
        if "not a git repository" in said or "work tree" in said:
            raise NoRepository(
                f"{folder} is not inside a git repository's work tree.",
                "Change to your project's folder, or start one with `git init`.",
            )
        if done.returncode:
            raise CannotCheck(f"git cannot open the repository around {folder}.", said)
        top, shared, index, shallow = os.fsdecode(done.stdout).splitlines()[-4:]
        return cls(Path(top), Path(shared), Path(index), shallow == "true")

    @classmethod
    def create(cls, folder: Path) -> "Repository":
        folder.mkdir()
        _git(folder, ("init", "--quiet", "--template="))
        return cls.containing(folder)

    def run(self, *args: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> bytes:
        done = _git(self.top, args, stdin, env)
        if done.returncode:
            raise CannotCheck(
                f"git failed: {done.stderr.decode(errors='replace').strip()}",
                "Check the repository with `git status` and `git fsck`.",
            )
        return done.stdout

    def try_run(self, *args: str) -> str | None:
        """The answer to a question that git may have none for."""
        done = _git(self.top, args)
        return None if done.returncode else os.fsdecode(done.stdout).strip()

    def resolve_commit(self, revision: str) -> str | None:
        return self.try_run("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")

    def list_paths(self, command: str, *args: str) -> list[str]:
        return os.fsdecode(self.run(command, "-z", *args)).split("\0")[:-1]

    def read_blobs(self, ids: list[str]) -> list[bytes]:
        output = self.run("cat-file", "--batch", stdin="".join(f"{blob}\n" for blob in ids).encode()) if ids else b""
        contents, at = [], 0
        for _ in ids:
            start = output.index(b"\n", at) + 1
            size = int(output[at:start].split()[2])
            contents.append(output[start : start + size])
            at = start + size + 1
        return contents

    def files_at(self, commit: str | None, paths: Collection[str]) -> dict[str, bytes]:
        """Those of `paths` that the commit has."""
        wanted = set(paths)
        entries = (
            entry.split("\t", 1) for entry in (self.list_paths("ls-tree", "-r", commit) if commit and wanted else ())
        )
        ids = {path: facts.split()[2] for facts, path in entries if path in wanted and " blob " in facts}
        return dict(zip(ids, self.read_blobs(list(ids.values())), strict=True))

    def files_containing(self, word: str) -> list[str]:
        """The text files of the working tree in which a word occurs."""
        options = ("-z", "-l", "-w", "-F", "-I", "--untracked", "--no-color", "--no-recurse-submodules")
        return (self.try_run("grep", *options, "-e", word) or "").split("\0")[:-1]

    def ignored(self) -> list[str]:
        """What git ignores, such as generated code, less litter. A folder stands for all in it."""
        litter = PathSet(set(_LITTER) - {"*.egg-info/"})  # an editable install keeps its metadata there
        found = self.list_paths("ls-files", "--others", "--ignored", "--exclude-standard", "--directory")
        return [path.rstrip("/") for path in found if path not in litter]

    @cached_property
    def untracked(self) -> list[str]:
        """New files, less what git ignores, litter, virtual environments and nested repositories."""
        found = self.list_paths("ls-files", "--others", "--exclude-standard")
        environments = {path.removesuffix("/pyvenv.cfg") for path in found if path.endswith("/pyvenv.cfg")}
        litter = PathSet(_LITTER)
        return [
            path
            for path in found
            if not path.endswith("/") and environments.isdisjoint(parent_folders(path)) and path not in litter
        ]

    def list_files(self) -> frozenset[str]:
        """What the working tree holds."""
        tracked = set(self.list_paths("ls-files", "--cached")).difference(self.list_paths("ls-files", "--deleted"))
        return frozenset(tracked.union(self.untracked))
