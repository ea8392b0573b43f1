"""Where a repository's workflows get Paddock: always one commit, since a branch could move under the bot's token."""

import re
from dataclasses import dataclass
from pathlib import Path

from checks.core.errors import CannotCheck
from checks.git.repository import Repository

_URL = re.compile(r"(?:git\+)?((?:https?|file)://[\w./:~+-]+?)/?", re.IGNORECASE)
_SSH = re.compile(r"(?:git\+)?(?:ssh://)?git@([\w.-]+)[:/](?!\d+/)")  # with a port, the web address is unknown
_FORMS = "Give the folder of a clone of Paddock, or URL@COMMIT. `git ls-remote URL HEAD` prints a commit."


@dataclass(frozen=True)
class Origin:
    """With no URL, it is the repository that they are in."""

    url: str | None = None
    commit: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Origin":
        """Of `URL@COMMIT`, or of the folder of a clone."""
        if (text := text.strip()) and (folder := Path(text).expanduser()).is_dir():
            return cls._of_clone(folder)
        url, _, commit = text.rpartition("@")
        if not re.fullmatch(r"[0-9a-f]{40}", commit, re.IGNORECASE):
            raise CannotCheck("--from is no folder, and does not end in `@` and a commit's 40 digits.", _FORMS)
        return cls(_public(url, "The URL in --from"), commit.lower())

    @classmethod
    def _of_clone(cls, folder: Path) -> "Origin":
        clone = Repository.containing(folder) if (folder / ".git").exists() else None
        if not clone or not clone.files_at(head := clone.resolve_commit("HEAD"), ["templates/checks-bot.yml.j2"]):
            raise CannotCheck(f"{folder} is not a clone of Paddock.", _FORMS)
        url = _public(clone.try_run("config", "remote.origin.url") or "", f"The `origin` of {folder}")
        if not clone.try_run("for-each-ref", "--contains=HEAD", "refs/remotes/origin"):
            raise CannotCheck(f"The commit that {folder} is at is on no branch of its `origin`.", "Push it first.")
        return cls(url, head)

    @property
    def action(self) -> str | None:
        """What `uses:` names. Only a repository on github.com is sure to be found that way."""
        if self.url is None:
            return "./"
        match = re.fullmatch(r"https://github\.com/([^/]+/[^/]+?)(?:\.git)?", self.url)
        return f"{match[1]}@{self.commit}" if match else None


def _public(url: str, what: str) -> str:
    """The address as a runner can use it, which has no SSH key. An error does not repeat it: it may hold a password."""
    if not (match := _URL.fullmatch(_SSH.sub(r"https://\1/", url))):
        raise CannotCheck(
            f"{what} is not a plain https address, with no user or password.",
            "Give --from URL@COMMIT, with an address that GitHub's runners can fetch.",
        )
    return match[1]
