"""A private clone with two trees: the base's, which is trusted, and the head's, which is only ever read."""

import base64
import os
import tempfile
from pathlib import Path

from checks.bot.github.client import Api, GitHubRefused, GitHubUnavailable, retried
from checks.core.errors import CannotCheck
from checks.git.repository import Repository

_CONFIG = f"""\
[core]
symlinks = false  # a link in a pull request must not lead us to a file of this machine
hooksPath = {os.devnull}
fsmonitor = false
[submodule]
recurse = false
[commit]
gpgSign = false
[gc]
autoDetach = false
[http]
lowSpeedLimit = 1000
lowSpeedTime = 60
[remote "origin"]
promisor = true
partialCloneFilter = blob:none
"""
# This outranks any .gitattributes, so that none can start a filter or hide a diff.
_ATTRIBUTES = "* -filter -text -ident -working-tree-encoding !diff !merge\n"


class Mirror:
    def __init__(self, api: Api, url: str) -> None:
        self._api, self._url = api, url
        self._folder = tempfile.TemporaryDirectory(prefix="checks-")
        self._fetched: set[str] = set()
        self._base: Repository | None = None
        self.head = Repository.create(Path(self._folder.name, "head"))
        with (self.head.common_dir / "config").open("a") as config:
            config.write(_CONFIG)
        self.head.run("config", "--", "remote.origin.url", url)
        (self.head.common_dir / "info").mkdir(exist_ok=True)
        (self.head.common_dir / "info/attributes").write_text(_ATTRIBUTES)

    def close(self) -> None:
        self._folder.cleanup()

    def check_out(self, base: str, head: str) -> Repository:
        """Returns the base's tree. Afterwards the change can be read without the network."""
        self.fetch(base, head)
        if self._base is None:
            folder = Path(self._folder.name, "base")
            self.git("worktree", "add", "--quiet", "--no-checkout", "--detach", str(folder), base)
            self._base = Repository.containing(folder)
        self.git("-C", str(self._base.top), "checkout", "--quiet", "--force", "--detach", base)
        self.git("checkout", "--quiet", "--force", "--detach", head)
        if merge_base := self.head.try_run("merge-base", base, head):
            self.git("diff", "--shortstat", merge_base, head)  # which fetches the old contents
        return self._base

    def fetch(self, *commits: str) -> None:
        if wanted := [commit for commit in commits if commit not in self._fetched]:
            # The refs tell the next fetch what we already have.
            names = (f"+{commit}:refs/fetched/{index}" for index, commit in enumerate(wanted))
            self.git("fetch", "--quiet", "--no-tags", "--filter=blob:none", "origin", *names)
            self._fetched.update(wanted)

    def git(self, *args: str) -> bytes:
        """A command that may reach GitHub, whose failure says nothing about the pull request."""
        try:
            return self.head.run(*args, env=self._credentials())
        except (GitHubUnavailable, GitHubRefused):
            raise
        except CannotCheck as error:
            raise GitHubUnavailable(error.cause) from None

    def _credentials(self) -> dict[str, str]:
        """In the environment, so that the token is in no file and no process list."""
        auth = self._api.requester.auth
        token = retried("a token", lambda: auth.token if auth else "")
        basic = base64.b64encode(f"x-access-token:{token}".encode()).decode()
        return {
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"http.{self._url}.extraHeader",
            "GIT_CONFIG_VALUE_0": f"Authorization: Basic {basic}",
        }
