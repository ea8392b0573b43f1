"""A copy of the working tree with a git repository of its own, in which the policy's commands run.

Formatters rewrite files, and tools such as pre-commit ask git which files there are. In this copy both work, and
neither touches the user's files or index.
"""

import os
import re
import shutil
from pathlib import Path

from checks.core.change import Change
from checks.git.repository import Repository, run_git
from checks.git.scratch_copy import ScratchCopy

# A git hook sets these, and they would aim the commands below at the user's repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
_NO_HOOKS = ("-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=false")
# These settings decide whether a file counts as changed, and a clone does not inherit them.
_INHERITED_SETTINGS = r"^core\.(autocrlf|eol|filemode|symlinks)$"


class CommandCopy:
    def __init__(self, repository: Repository, files: frozenset[str], change: Change) -> None:
        self._repository = repository
        self._change = change
        self._tree = ""
        self.scratch = ScratchCopy(repository, files, is_sandboxed=False)

    def reset(self) -> Path:
        """Make the copy equal to the working tree, with every change staged on top of `HEAD`. Return its top folder."""
        top = self.scratch.reset({})
        # With `--shared`, the clone reads the user's objects in place. `--mirror` keeps names such as `origin/main`.
        self._git("clone", "--quiet", "--mirror", "--shared", "--template=", str(self._repository.top), ".git")
        self._git("config", "core.bare", "false")
        self._git("config", "--remove-section", "remote.origin")  # or a `git push` would overwrite the user's branches
        self._inherit_settings()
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
        # A file may differ from HEAD without being part of the change, as with git-crypt or `--skip-worktree`.
        self._git("add", "--update")
        self._tree = self._git("write-tree").decode().strip()  # the command may stage its own edits
        for path in self.scratch.ignored_links:
            if (top / path).name == "node_modules":
                _replace_with_folder_of_links(top / path)
        return top

    def rewritten_files(self) -> tuple[list[str], str]:
        """Return the files that git tracks and that were edited or deleted since the last `reset`, and their diff."""
        options = (
            "--no-ext-diff",
            "--no-textconv",
            "--no-color",
            "--no-renames",
            "--ignore-submodules",
            "--diff-filter=MDT",
        )
        names = self._git("diff", *options, "--name-only", "-z", self._tree)
        if not names:
            return [], ""
        return os.fsdecode(names).split("\0")[:-1], self._git("diff", *options, self._tree).decode(errors="replace")

    def close(self) -> None:
        self.scratch.close()

    def _inherit_settings(self) -> None:
        """Make git ignore the same files, and convert the same line ends, as in the working tree."""
        for line in (self._repository.try_run("config", "--get-regexp", _INHERITED_SETTINGS) or "").splitlines():
            name, _, value = line.partition(" ")
            self._git("config", name, value or "true")
        own_excludes = self._repository.common_dir / "info" / "exclude"
        patterns = [os.fsdecode(own_excludes.read_bytes())] if own_excludes.is_file() else []
        # A pattern such as `.venv/` matches only a folder, and not the link that stands for the folder in the copy.
        patterns += ["/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", path) for path in self.scratch.ignored_links]
        info_folder = self.scratch.top / ".git" / "info"
        info_folder.mkdir(exist_ok=True)
        (info_folder / "exclude").write_bytes(os.fsencode("\n".join(patterns)))

    def _git(self, *args: str, stdin: bytes = b"") -> bytes:
        process = run_git(self.scratch.top, [*_NO_HOOKS, *args], stdin, without=_REPOSITORY_VARIABLES)
        return Repository.output_of(process)


def _replace_with_folder_of_links(link: Path) -> None:
    """Give each package a link of its own. `npm ci` empties `node_modules`, and would do so through a single link."""
    original = link.resolve()
    if not original.is_dir():
        return
    link.unlink()
    link.mkdir()
    for item in original.iterdir():
        if item.is_file() or item.name == ".bin":  # npm rewrites its lists of packages and of programs
            _copy_with_links(item, link / item.name)
        elif item.name != ".cache":
            (link / item.name).symlink_to(item)
            if item.name.startswith("@"):  # a scope is a folder of packages
                _replace_with_folder_of_links(link / item.name)


def _copy_with_links(source: Path, destination: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, destination, symlinks=True)
    else:
        shutil.copy2(source, destination)
