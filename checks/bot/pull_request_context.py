"""What the bot reads about one pull request while it brings that pull request up to date."""

from dataclasses import dataclass, replace
from functools import cached_property
from urllib.parse import quote

from checks.bot.comments import PullRequestComments
from checks.bot.github.client import GitHubApi
from checks.bot.github.clone import LocalClone
from checks.bot.github.payloads import Branch, CollaboratorPermission, PullRequestPayload
from checks.bot.repo_session import RepoSession
from checks.config.settings import default_settings, read_settings
from checks.context import RunContext, read_run_context
from checks.core.errors import CannotCheck
from checks.settings import Settings


@dataclass(frozen=True)
class LoadedSettings:
    """The result of loading the base branch's policy, messages and templates."""

    settings: Settings
    """The base branch's settings. If those are broken, these are the built-in ones, so that the bot can say so."""
    error: CannotCheck | None = None
    """What is wrong with the base branch's settings."""


class PullRequestContext:
    """A snapshot of one pull request. Each part is read from GitHub when it is first needed, and then kept.

    To see later changes, create a new context.
    """

    def __init__(self, session: RepoSession, number: int) -> None:
        self.session = session
        self.pull_request = session.api.get(PullRequestPayload, f"pulls/{number}")
        self._is_maintainer_by_login: dict[str, bool] = {}

    @property
    def api(self) -> GitHubApi:
        return self.session.api

    @property
    def bot_login(self) -> str:
        return self.session.account.login

    @property
    def clone(self) -> LocalClone:
        return self.session.clone(self.pull_request.base.repo.clone_url)

    @property
    def head_sha(self) -> str:
        return self.pull_request.head.sha

    @property
    def base_sha(self) -> str:
        """The base branch's latest commit. The payload's `base.sha` lags behind, and may have an outdated policy."""
        return self.base_branch.commit.sha

    @cached_property
    def base_branch(self) -> Branch:
        return self.api.get(Branch, f"branches/{quote(self.pull_request.base.ref)}")

    @cached_property
    def merge_base(self) -> str | None:
        self.clone.fetch(self.base_sha, self.head_sha)
        return self.clone.head_tree.try_run("merge-base", self.base_sha, self.head_sha)

    @cached_property
    def comments(self) -> PullRequestComments:
        return PullRequestComments(self.api, self.pull_request.number, self.bot_login)

    @cached_property
    def loaded_settings(self) -> LoadedSettings:
        """The settings come from the base branch, so that a pull request cannot loosen the rules that judge it."""
        base_tree = self.clone.check_out(self.base_sha, self.head_sha)
        try:
            return LoadedSettings(read_settings(base_tree.top, self.session.lang))
        except CannotCheck as error:
            return LoadedSettings(default_settings(base_tree, self.session.lang), error)

    @property
    def settings(self) -> Settings:
        return self.loaded_settings.settings

    def fall_back_to_default_settings(self, error: CannotCheck) -> None:
        """Use the built-in settings from now on, because one of the base branch's templates failed with `error`."""
        self.loaded_settings = LoadedSettings(default_settings(self.clone.head_tree, self.settings.say.lang), error)

    @cached_property
    def run_context(self) -> RunContext:
        """The context for the steps: the head's files, under the base branch's policy and templates."""
        head_tree = self.clone.head_tree
        found_policy = self.settings.found_policy
        if found_policy.file:
            # The folder of the policy file marks the project's root, which has to be in the head's work tree.
            found_policy = replace(found_policy, file=head_tree.top / found_policy.file.name)
        settings = replace(self.settings, start=head_tree.top, repository=head_tree, found_policy=found_policy)

        run_context = read_run_context(settings, self.base_sha, self.pull_request.text)
        # Reports show the base by its branch name instead of its SHA.
        change = replace(run_context.change, base=self.pull_request.base.ref)
        return replace(run_context, change=change)

    def is_maintainer(self, login: str) -> bool:
        """Return whether a user has write access to the repository."""
        if not login:  # a deleted account
            return False
        if login not in self._is_maintainer_by_login:
            access = self.api.get_or_none(CollaboratorPermission, f"collaborators/{quote(login)}/permission")
            self._is_maintainer_by_login[login] = access is not None and access.permission in ("admin", "write")
        return self._is_maintainer_by_login[login]
