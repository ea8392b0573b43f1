"""A copy of the working tree with a git repository of its own, in which the policy's commands run.

Formatters rewrite files, and tools such as pre-commit ask git which files there are. In this copy both work, and
neither touches the user's files or index.
"""

import os
from pathlib import Path

from checks.core.change import Change
from checks.git.repository import Repository, run_git
from checks.git.scratch_copy import ScratchCopy

# A git hook sets these, and they would aim the commands below at the user's repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
_NO_HOOKS = ("-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=false")


class CommandCopy:
    def __init__(self, repository: Repository, files: frozenset[str], change: Change) -> None:
        self._repository = repository
        self._change = change
        self._tree = ""
        self.scratch = ScratchCopy(repository, files)

    def reset(self) -> Path:
        """Make the copy equal to the working tree, with every change staged on top of `HEAD`. Return its top folder."""
        top = self.scratch.reset({})
        # With `--shared`, the clone reads the user's objects in place. `--mirror` keeps names such as `origin/main`.
        self._git("clone", "--quiet", "--mirror", "--shared", "--template=", str(self._repository.top), ".git")
        self._git("config", "core.bare", "false")
        self._git("config", "--remove-section", "remote.origin")  # or a `git push` would overwrite the user's branches
        self._git("update-ref", "--no-deref", "HEAD", self._change.head)
        self._git("read-tree", "HEAD")
        paths = [path for path in self._change.paths if (top / path).is_symlink() or not (top / path).is_dir()]
        self._git(
            "update-index",
            "--add",
            "--remove",
            "--replace",
            "-z",
            "--stdin",
            stdin=os.fsencode("\0".join([*paths, ""])),
        )
        self._tree = self._git("write-tree").decode().strip()  # the command may stage its own edits
        return top

    def rewritten_files(self) -> tuple[list[str], str]:
        """Return the files that git tracks and that were edited since the last `reset`, and their diff."""
        options = ("--no-ext-diff", "--no-textconv", "--no-color", "--ignore-submodules", "--diff-filter=M")
        names = self._git("diff", *options, "--name-only", "-z", self._tree)
        if not names:
            return [], ""
        return os.fsdecode(names).split("\0")[:-1], self._git("diff", *options, self._tree).decode(errors="replace")

    def close(self) -> None:
        self.scratch.close()

    def _git(self, *args: str, stdin: bytes = b"") -> bytes:
        process = run_git(self.scratch.top, [*_NO_HOOKS, *args], stdin, without=_REPOSITORY_VARIABLES)
        return Repository.output_of(process)
