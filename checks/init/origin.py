"""Works out where the generated workflows install Paddock from. The user gives this with `checks init --from`.

The workflows always name one commit. The bot holds a write token, and a branch or a tag could be moved to other code.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from checks.core.errors import CannotCheck
from checks.git.repository import Repository

_FULL_COMMIT_HASH = re.compile(r"[0-9a-f]{40}", re.IGNORECASE)
# "https://example.com/tools/paddock", which may have pip's prefix "git+". The URL goes into a shell command in a
# workflow, so only harmless characters are allowed. There is no "@" among them, which also rules out a password.
_PLAIN_URL = re.compile(r"(?:git\+)?(?P<url>(?:https?|file)://[\w./:~+-]+?)/?", re.IGNORECASE)
# The start of an SSH address, such as "git@github.com:". One with a port does not match, as its web address is unknown.
_SSH_PREFIX = re.compile(r"(?:git\+)?(?:ssh://)?git@(?P<host>[\w.-]+)[:/](?!\d+/)")
# "https://github.com/acme/paddock.git"
_GITHUB_URL = re.compile(r"https://github\.com/(?P<repository>[^/]+/[^/]+?)(?:\.git)?")

_FILE_IN_EVERY_CLONE = "templates/checks-bot.yml.j2"
_HOW_TO_USE_FROM = (
    "Pass --from the folder of a clone of Paddock, or URL@COMMIT. `git ls-remote URL HEAD` prints the latest commit."
)


@dataclass(frozen=True)
class Origin:
    """A repository of Paddock and a commit in it. Paddock's own workflows use `Origin()`, meaning "this checkout"."""

    url: str | None = None
    commit: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Origin":
        """Parse the value of `--from`, which is either `URL@COMMIT` or the folder of a clone."""
        text = text.strip()
        folder = Path(text).expanduser()
        if text and folder.is_dir():
            return cls._from_clone(folder)
        url, _, commit = text.rpartition("@")
        if not _FULL_COMMIT_HASH.fullmatch(commit):
            raise CannotCheck(
                "The value of --from is not a folder, and does not end with `@` and the 40 digits of a commit hash.",
                _HOW_TO_USE_FROM,
            )
        return cls(_url_for_runners(url, "The URL in --from"), commit.lower())

    @classmethod
    def _from_clone(cls, folder: Path) -> "Origin":
        """Return the clone's remote `origin` and its current commit, after checking that CI can fetch that commit."""
        not_a_clone = CannotCheck(f"{folder} is not a clone of Paddock.", _HOW_TO_USE_FROM)
        if not (folder / ".git").exists():
            raise not_a_clone
        clone = Repository.containing(folder)
        head = clone.resolve_commit("HEAD")
        if not clone.files_at(head, [_FILE_IN_EVERY_CLONE]):
            raise not_a_clone

        remote_url = clone.try_run("config", "remote.origin.url") or ""
        url = _url_for_runners(remote_url, f"The remote `origin` of {folder}")
        remote_branches_with_head = clone.try_run("for-each-ref", "--contains=HEAD", "refs/remotes/origin")
        if not remote_branches_with_head:
            raise CannotCheck(
                f"The current commit of {folder} is not on any branch of its remote `origin`, so CI cannot fetch it.",
                "Push it first.",
            )
        return cls(url, head)

    @property
    def action(self) -> str | None:
        """The value for a workflow's `uses:`. It is None for a host other than github.com, where that may not work."""
        if self.url is None:
            return "./"
        github = _GITHUB_URL.fullmatch(self.url)
        return f"{github['repository']}@{self.commit}" if github else None


def _url_for_runners(url: str, description: str) -> str:
    """Return `url` in a form that a CI runner can fetch without an SSH key.

    An error names the URL by its `description` and does not repeat it, because it may contain a password.
    """
    match = _PLAIN_URL.fullmatch(_SSH_PREFIX.sub(r"https://\g<host>/", url))
    if match is None:
        raise CannotCheck(
            f"{description} must be a plain https address, with no user name or password.",
            "Pass --from URL@COMMIT, with an address that GitHub's runners can fetch.",
        )
    return match["url"]
