"""One look at one pull request: what GitHub says of it now, and the base branch's settings that judge it."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar, cast
from urllib.parse import quote

from checks.bot.comments import Comments
from checks.bot.github.account import Account
from checks.bot.github.client import Api
from checks.bot.github.mirror import Mirror
from checks.bot.github.payloads import Branch, Permission, PullRequestPayload
from checks.config.settings import default_settings, read_settings
from checks.context import RunContext, read_run_context
from checks.core.errors import CannotCheck
from checks.core.messages import Lang
from checks.settings import Settings

T = TypeVar("T")
_MOST_KEPT = 64


class RepoSession:
    """A repository that the bot serves, with what it keeps from one visit to the next to save time."""

    def __init__(self, account: Account, repository: str, lang: Lang | None = None) -> None:
        self.account, self.lang = account, lang
        self.api: Api = account.api(repository)
        self._mirror: Mirror | None = None
        self._kept: OrderedDict[object, Any] = OrderedDict()

    def mirror(self, url: str) -> Mirror:
        self._mirror = self._mirror or Mirror(self.api, url)
        return self._mirror

    def kept(self, key: object, make: Callable[[], T]) -> T:
        """For what never changes under its id, such as an artifact or the log of a finished job."""
        self._kept[key] = self._kept.pop(key) if key in self._kept else make()
        while len(self._kept) > _MOST_KEPT:
            self._kept.popitem(last=False)
        return cast(T, self._kept[key])

    def close(self) -> None:
        if self._mirror:
            self._mirror.close()
        self._mirror = None


@dataclass
class PullRequestContext:
    session: RepoSession
    pull: PullRequestPayload
    settings_error: CannotCheck | None = None  # why the base's settings could not be used
    _permissions: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def to(cls, session: RepoSession, number: int) -> "PullRequestContext":
        session.api.before_next_write = None
        return cls(session, session.api.get(PullRequestPayload, f"pulls/{number}"))

    @property
    def api(self) -> Api:
        return self.session.api

    @property
    def login(self) -> str:
        return self.session.account.login

    @property
    def mirror(self) -> Mirror:
        return self.session.mirror(self.pull.base.repo.clone_url)

    @cached_property
    def branch(self) -> Branch:
        """The pull request's own `base.sha` lags behind, and the policy has to be today's."""
        return self.api.get(Branch, f"branches/{quote(self.pull.base.ref)}")

    @cached_property
    def comments(self) -> Comments:
        return Comments(self.api, self.pull.number, self.login)

    @cached_property
    def settings(self) -> Settings:
        base = self.mirror.check_out(self.branch.commit.sha, self.pull.head.sha)
        try:
            return read_settings(base.top, self.session.lang)
        except CannotCheck as error:
            self.settings_error = error
            return default_settings(base, self.session.lang)

    @cached_property
    def run_context(self) -> RunContext:
        """The head's files under the base's policy, templates and pull-request template."""
        settings, head, name = self.settings, self.mirror.head, self.pull.base.ref
        found = replace(
            settings.found_policy, file=settings.found_policy.file and head.top / settings.found_policy.file.name
        )
        context = read_run_context(
            replace(settings, start=head.top, repository=head, found_policy=found),
            self.branch.commit.sha,
            self.pull.text,
        )
        return replace(context, change=replace(context.change, base=name))

    @cached_property
    def merge_base(self) -> str | None:
        self.mirror.fetch(self.branch.commit.sha, self.pull.head.sha)
        return self.mirror.head.try_run("merge-base", self.branch.commit.sha, self.pull.head.sha)

    def is_maintainer(self, login: str) -> bool:
        """Whether they may write to the repository."""
        if login not in self._permissions:
            found = self.api.find(Permission, f"collaborators/{quote(login)}/permission") if login else None
            self._permissions[login] = bool(found and found.permission in ("admin", "write"))
        return self._permissions[login]
