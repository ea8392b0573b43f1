"""Makes a patch from new contents of files, and applies a patch to the working tree."""

import os
from collections.abc import Mapping

from checks.core.errors import CannotCheck
from checks.core.temporary import temporary_folder
from checks.git.repository import Repository, run_git

# The user's settings could add colour, convert line ends or run an external program.
_NO_USER_SETTINGS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_COUNT": "0"}


def make_patch(repository: Repository, new_texts: Mapping[str, str]) -> str:
    """Return the patch that gives these files of the working tree these texts. The files must be in UTF-8."""
    with temporary_folder() as folder:
        for side in ("a", "b"):
            (folder / side).mkdir()
        for path, text in new_texts.items():
            file = repository.top / path
            contents = {"a": file.read_bytes()} if file.exists() else {}
            for side, content in (contents | {"b": text.encode()}).items():
                (folder / side / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / side / path).write_bytes(content)
        options = ["--no-index", "--no-prefix", "--no-ext-diff", "--no-color", "--no-renames", "--text"]
        process = run_git(folder, ["diff", *options, "a", "b"], env=_NO_USER_SETTINGS)
    if not process.stdout:
        raise CannotCheck("git could not make a patch.", process.stderr.decode(errors="replace").strip())
    return process.stdout.decode()


def apply_patch(repository: Repository, patch: str) -> None:
    """Apply the patch either whole or not at all. The index is left alone."""
    process = run_git(repository.top, ["apply", "--whitespace=nowarn", "-"], patch.encode())
    if process.returncode:
        raise CannotCheck(
            f"The patch does not apply, so no file was changed: {process.stderr.decode(errors='replace').strip()}",
            "If a test file was edited during the run, run the command again.",
        )
