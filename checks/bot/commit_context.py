"""What the bot reads about a commit that is to be merged: the head of a pull request, or of a merge group."""

from dataclasses import dataclass, replace
from functools import cached_property
from urllib.parse import quote

from checks.bot.github.client import GitHubApi
from checks.bot.github.clone import LocalClone
from checks.bot.github.payloads import Branch, Repo
from checks.bot.repo_session import RepoSession
from checks.config.settings import default_settings, read_settings
from checks.context import RunContext, read_run_context
from checks.core.change import Change, PullRequest
from checks.core.errors import CannotCheck
from checks.git.history import read_change
from checks.settings import Settings


@dataclass(frozen=True)
class LoadedSettings:
    """The result of loading the base branch's policy, messages and templates."""

    settings: Settings
    """The base branch's settings. If those are broken, these are the built-in ones, so that the bot can say so."""
    error: CannotCheck | None = None
    """What is wrong with the base branch's settings."""


@dataclass
class CommitContext:
    """A snapshot. Each part is read from GitHub when it is first needed, and then kept.

    To see later changes, create a new context.
    """

    session: RepoSession
    repository: Repo
    number: int
    """The pull request that the commit stands for."""
    base_ref: str
    head_sha: str
    text: PullRequest
    is_approved: bool = False
    """True for a merge group. Any change to the policy in it has been approved, so its own policy applies."""

    @property
    def api(self) -> GitHubApi:
        return self.session.api

    @property
    def bot_login(self) -> str:
        return self.session.account.login

    @property
    def clone(self) -> LocalClone:
        return self.session.clone(self.repository.clone_url)

    @property
    def base_sha(self) -> str:
        """The base branch's latest commit. A payload's `base.sha` lags behind, and may have an outdated policy."""
        return self.base_branch.commit.sha

    @cached_property
    def base_branch(self) -> Branch:
        return self.api.get(Branch, f"branches/{quote(self.base_ref)}")

    @cached_property
    def merge_base(self) -> str | None:
        self.clone.fetch(self.base_sha, self.head_sha)
        return self.clone.head_tree.try_run("merge-base", self.base_sha, self.head_sha)

    @cached_property
    def loaded_settings(self) -> LoadedSettings:
        """The settings come from the base branch, so that a pull request cannot loosen the rules that judge it."""
        base_tree = self.clone.check_out(self.base_sha, self.head_sha)
        if self.is_approved:
            base_tree = self.clone.check_out(self.head_sha, self.head_sha)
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
        """The context for the steps: the head merged into the base branch, or with conflicts the head by itself."""
        merged = self.read_merge(self.base_sha) if self.merge_base not in (None, self.base_sha) else None
        return merged or self.read_head()

    @cached_property
    def head_change(self) -> Change:
        """The change with the head's own line numbers. Asking for it may check out the head."""
        if self.run_context.change.head == self.head_sha:
            return self.run_context.change
        self.clone.check_out_head(self.head_sha)
        return read_change(self.clone.head_tree, self.base_sha)

    def read_merge(self, base: str) -> RunContext | None:
        """Check out the head merged into `base`, and return its context. Return None if they have conflicts."""
        settings = self.settings  # loading them checks out the head, so it has to come first
        return self._read_work_tree(settings) if self.clone.check_out_merge(base, self.head_sha) else None

    def read_head(self) -> RunContext:
        settings = self.settings
        self.clone.check_out_head(self.head_sha)
        return self._read_work_tree(settings)

    def _read_work_tree(self, settings: Settings) -> RunContext:
        head_tree = self.clone.head_tree
        found_policy = settings.found_policy
        if found_policy.file:
            # The folder of the policy file marks the project's root, which has to be in the head's work tree.
            found_policy = replace(found_policy, file=head_tree.top / found_policy.file.name)
        settings = replace(settings, start=head_tree.top, repository=head_tree, found_policy=found_policy)

        run_context = read_run_context(settings, self.base_sha, self.text)
        # Reports show the base by its branch name instead of its SHA.
        return replace(run_context, change=replace(run_context.change, base=self.base_ref))
