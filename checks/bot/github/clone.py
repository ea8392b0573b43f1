"""The bot's temporary clone of a repository.

The clone has two work trees. One holds the base branch, whose policy and templates are trusted. The other holds the
pull request's head, which is untrusted, so git is configured never to run or follow anything in it.
"""

import base64
import os
import tempfile
from pathlib import Path

from checks.bot.github.client import GitHubApi
from checks.bot.github.errors import GitHubUnavailable
from checks.bot.github.retry import with_retries
from checks.core.errors import CannotCheck
from checks.git.repository import Repository

_GIT_CONFIG = f"""\
[core]
symlinks = false  # a symbolic link in a pull request must not lead to a file of this machine
hooksPath = {os.devnull}
fsmonitor = false
[submodule]
recurse = false
[commit]
gpgSign = false
[gc]
autoDetach = false
[http]
lowSpeedLimit = 1000  # give up on a transfer that stays below this many bytes a second
lowSpeedTime = 60
[remote "origin"]
promisor = true  # a partial clone, which fetches the content of a file only when it is needed
partialCloneFilter = blob:none
"""
# `.git/info/attributes` overrides every `.gitattributes` file, so a pull request cannot run a filter or hide its diff.
_GIT_ATTRIBUTES = "* -filter -text -ident -working-tree-encoding !diff !merge\n"
# The test merge is never pushed. As on GitHub, a new file stays in its folder even if the base renamed that folder.
_MERGE_SETTINGS = ("-c", "user.name=checks", "-c", "user.email=checks@localhost", "-c", "merge.directoryRenames=false")


class LocalClone:
    def __init__(self, api: GitHubApi, url: str) -> None:
        self._api = api
        self._url = url
        self._folder = tempfile.TemporaryDirectory(prefix="checks-")
        self._fetched_commits: set[str] = set()
        self._base_tree: Repository | None = None
        self.head_tree = Repository.create(Path(self._folder.name, "head"))
        """The work tree of the pull request's head. Use it for git commands that need no network."""
        self._configure_git()

    def close(self) -> None:
        self._folder.cleanup()

    def check_out(self, base: str, head: str) -> Repository:
        """Check out both commits, and return the base's work tree. The change can then be read offline."""
        self.fetch(base, head)
        if self._base_tree is None:
            folder = Path(self._folder.name, "base")
            self.run_online("worktree", "add", "--quiet", "--no-checkout", "--detach", str(folder), base)
            self._base_tree = Repository.containing(folder)
        self.run_online("-C", str(self._base_tree.top), "checkout", "--quiet", "--force", "--detach", base)
        self.check_out_head(head)

        merge_base = self.head_tree.try_run("merge-base", base, head)
        if merge_base:
            # The output is not needed. Computing the diff makes git fetch the old content of the changed files.
            self.run_online("diff", "--shortstat", merge_base, head)
        return self._base_tree

    def check_out_head(self, head: str) -> None:
        self.run_online("checkout", "--quiet", "--force", "--detach", head)

    def check_out_merge(self, base: str, head: str) -> bool:
        """Check out the merge of `head` into `base`, which must both be fetched. Return False on a conflict."""
        self.check_out_head(base)
        try:
            self.run_online(*_MERGE_SETTINGS, "merge", "--quiet", "--no-ff", "--no-edit", "--no-verify", head)
        except GitHubUnavailable:
            has_conflicts = self.head_tree.run("ls-files", "--unmerged")
            self.head_tree.try_run("merge", "--abort")
            if not has_conflicts:
                raise
            return False
        return True

    def fetch(self, *commits: str) -> None:
        missing = [commit for commit in commits if commit not in self._fetched_commits]
        if not missing:
            return
        # Storing the commits under refs lets the next fetch tell GitHub which history the clone already has.
        refspecs = [f"+{commit}:refs/fetched/{index}" for index, commit in enumerate(missing)]
        self.run_online("fetch", "--quiet", "--no-tags", "--filter=blob:none", "origin", *refspecs)
        self._fetched_commits.update(missing)

    def run_online(self, *args: str) -> bytes:
        """Run a git command that may contact GitHub.

        A failure is raised as `GitHubUnavailable`, so that it is not mistaken for a fault of the pull request.
        """
        environment = self._credentials_environment()
        try:
            return self.head_tree.run(*args, env=environment)
        except CannotCheck as error:
            raise GitHubUnavailable(error.cause) from None

    def _configure_git(self) -> None:
        git_folder = self.head_tree.common_dir
        with (git_folder / "config").open("a") as config:
            config.write(_GIT_CONFIG)
        self.head_tree.run("config", "--", "remote.origin.url", self._url)
        (git_folder / "info").mkdir(exist_ok=True)
        (git_folder / "info/attributes").write_text(_GIT_ATTRIBUTES)

    def _credentials_environment(self) -> dict[str, str]:
        """Return variables that give git the token, which keeps the token out of files and the process list."""
        auth = self._api.requester.auth
        # For an App, reading `auth.token` sends a request whenever the installation's token has expired.
        token = with_retries("the request for a token", lambda: auth.token if auth else "")
        basic_auth = base64.b64encode(f"x-access-token:{token}".encode()).decode()
        return {
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"http.{self._url}.extraHeader",
            "GIT_CONFIG_VALUE_0": f"Authorization: Basic {basic_auth}",
        }
