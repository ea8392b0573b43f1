"""Runs git commands in one repository, and lists and reads its files."""

import io
import os
import subprocess
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from checks.core.errors import CannotCheck
from checks.core.paths import PathSet, parent_folders

# These files are left behind by tools. They are never part of a change, even if no .gitignore lists them.
_TOOL_CACHES = ("__pycache__/", "*.py[co]", ".*_cache/", ".hypothesis/", ".coverage", ".coverage.*", ".DS_Store")
_INSTALL_METADATA = "*.egg-info/"

_GIT_ENVIRONMENT = {
    "GIT_OPTIONAL_LOCKS": "0",  # do not refresh the user's index
    "GIT_TERMINAL_PROMPT": "0",  # never wait for a password
    "GIT_LITERAL_PATHSPECS": "1",  # a file name such as `[a]*.py` is not a pattern
    "LC_ALL": "C",  # print errors in English, because `Repository.containing` reads them
}
# These variables would change the diff, or conflict with GIT_LITERAL_PATHSPECS.
_REMOVED_VARIABLES = ("GIT_DIFF_OPTS", "GIT_GLOB_PATHSPECS", "GIT_NOGLOB_PATHSPECS", "GIT_ICASE_PATHSPECS")


class NoRepository(CannotCheck):
    """The folder is not in a git repository, or git is not installed. Some commands can work without a repository."""


@dataclass(frozen=True)
class Repository:
    top: Path
    """The top folder of the working tree."""
    common_dir: Path
    """The `.git` folder that all of the repository's worktrees share."""
    index: Path
    """This worktree's index file."""
    shallow: bool
    """True for a clone with truncated history, such as one made with `--depth`."""

    @classmethod
    def containing(cls, folder: Path) -> "Repository":
        """Return the repository whose working tree holds `folder`."""
        queries = ["--show-toplevel", "--git-common-dir", "--git-path", "index", "--is-shallow-repository"]
        process = run_git(folder, ["rev-parse", "--path-format=absolute", *queries])
        error = process.stderr.decode(errors="replace").strip()
        if "not a git repository" in error or "work tree" in error:
            raise NoRepository(
                f"{folder} is not inside the working tree of a git repository.",
                "Change to your project's folder, or create a repository with `git init`.",
            )
        if process.returncode:
            raise CannotCheck(f"git cannot open the repository that holds {folder}.", error)
        top, common_dir, index, is_shallow = os.fsdecode(process.stdout).splitlines()[-4:]
        return cls(Path(top), Path(common_dir), Path(index), shallow=is_shallow == "true")

    @classmethod
    def create(cls, folder: Path) -> "Repository":
        """Create `folder` as an empty repository, without the hooks of the user's template."""
        folder.mkdir()
        run_git(folder, ["init", "--quiet", "--template="])
        return cls.containing(folder)

    def run(self, *args: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> bytes:
        """Run a git command and return its output. Raise CannotCheck if it fails."""
        return self.output_of(run_git(self.top, args, stdin, env))

    @staticmethod
    def output_of(process: subprocess.CompletedProcess[bytes]) -> bytes:
        if process.returncode:
            raise CannotCheck(
                f"git failed: {process.stderr.decode(errors='replace').strip()}",
                "Check the repository with `git status` and `git fsck`.",
            )
        return process.stdout

    def try_run(self, *args: str) -> str | None:
        """Run a git command that may fail, such as a search. Return its output as text, or None if it failed."""
        process = run_git(self.top, args)
        return None if process.returncode else os.fsdecode(process.stdout).strip()

    def resolve_commit(self, revision: str) -> str | None:
        """Return the hash of the commit that `revision` names, or None if there is no such commit."""
        return self.try_run("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")

    def list_paths(self, command: str, *args: str) -> list[str]:
        """Run a git command that lists files, with `-z` so that no name is quoted, and return its entries."""
        return _split_at_nul(os.fsdecode(self.run(command, "-z", *args)))

    def read_blobs(self, ids: list[str]) -> list[bytes]:
        """Return the content of each blob, using one git process for all of them."""
        if not ids:
            return []
        request = "".join(f"{blob_id}\n" for blob_id in ids)
        output = io.BytesIO(self.run("cat-file", "--batch", stdin=request.encode()))
        contents = []
        for _ in ids:
            # For each blob, git prints the line `ID blob SIZE`, the content, and a newline.
            _id, _type, size = output.readline().split()
            contents.append(output.read(int(size)))
            output.readline()
        return contents

    def files_at(self, commit: str | None, paths: Collection[str]) -> dict[str, bytes]:
        """Return the content that each of `paths` has in `commit`, leaving out the paths that it lacks."""
        if not commit or not paths:
            return {}
        wanted_paths = set(paths)
        blob_ids = {}
        for entry in self.list_paths("ls-tree", "-r", commit):
            metadata, _, path = entry.partition("\t")
            _mode, object_type, object_id = metadata.split()
            if path in wanted_paths and object_type == "blob":
                blob_ids[path] = object_id
        contents = self.read_blobs(list(blob_ids.values()))
        return dict(zip(blob_ids, contents, strict=True))

    def files_containing(self, word: str) -> list[str]:
        """Return the text files in the working tree, tracked or not, that contain `word` as a whole word."""
        output = self.try_run(
            "grep",
            "-z",
            "--files-with-matches",
            "--word-regexp",
            "--fixed-strings",
            "-I",  # skip binary files
            "--untracked",
            "--no-color",
            "--no-recurse-submodules",
            "-e",
            word,
        )
        return _split_at_nul(output or "")

    def ignored(self) -> list[str]:
        """Return the files and whole folders that git ignores, such as generated code, except the caches of tools."""
        tool_caches = PathSet(_TOOL_CACHES)  # `*.egg-info` is kept, because an editable install needs it
        paths = self.list_paths("ls-files", "--others", "--ignored", "--exclude-standard", "--directory")
        return [path.rstrip("/") for path in paths if path not in tool_caches]

    @cached_property
    def untracked(self) -> list[str]:
        """The new files that git does not ignore, except tools' leftovers, virtual environments and nested clones."""
        paths = self.list_paths("ls-files", "--others", "--exclude-standard")
        virtual_environments = {path.removesuffix("/pyvenv.cfg") for path in paths if path.endswith("/pyvenv.cfg")}
        tool_leftovers = PathSet([*_TOOL_CACHES, _INSTALL_METADATA])
        untracked = []
        for path in paths:
            is_nested_repository = path.endswith("/")
            is_in_environment = not virtual_environments.isdisjoint(parent_folders(path))
            if not (is_nested_repository or is_in_environment or path in tool_leftovers):
                untracked.append(path)
        return untracked

    def list_files(self) -> frozenset[str]:
        """Return the tracked files that still exist in the working tree, and the `untracked` ones."""
        tracked = frozenset(self.list_paths("ls-files", "--cached"))
        deleted = self.list_paths("ls-files", "--deleted")
        return tracked.difference(deleted).union(self.untracked)


def run_git(
    folder: Path,
    args: Sequence[str],
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    without: Sequence[str] = (),
) -> subprocess.CompletedProcess[bytes]:
    """`env` adds environment variables, and `without` removes some."""
    environment = {name: value for name, value in os.environ.items() if name not in (*_REMOVED_VARIABLES, *without)}
    environment.update(_GIT_ENVIRONMENT)
    environment.update(env or {})
    try:
        return subprocess.run(["git", *args], cwd=folder, input=stdin, capture_output=True, env=environment)
    except FileNotFoundError:
        raise NoRepository("git is not installed.", "Install git 2.31 or later and put it on PATH.") from None


def _split_at_nul(output: str) -> list[str]:
    """Return the entries in the output of `git -z`, which ends each entry with a NUL."""
    return output.split("\0")[:-1]
