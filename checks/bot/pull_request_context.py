"""What the bot reads about one pull request while it brings that pull request up to date."""

from functools import cached_property
from urllib.parse import quote

from checks.bot.comments import PullRequestComments
from checks.bot.commit_context import CommitContext
from checks.bot.github.payloads import CollaboratorPermission, PullRequestPayload
from checks.bot.repo_session import RepoSession


class PullRequestContext(CommitContext):
    def __init__(self, session: RepoSession, number: int) -> None:
        self.pull_request = session.api.get(PullRequestPayload, f"pulls/{number}")
        base, head = self.pull_request.base, self.pull_request.head
        super().__init__(session, base.repo, number, base.ref, head.sha, self.pull_request.text)
        self._is_maintainer_by_login: dict[str, bool] = {}

    @cached_property
    def comments(self) -> PullRequestComments:
        return PullRequestComments(self.api, self.number, self.bot_login)

    def is_maintainer(self, login: str) -> bool:
        """Return whether a user has write access to the repository."""
        if not login:  # a deleted account
            return False
        if login not in self._is_maintainer_by_login:
            access = self.api.get_or_none(CollaboratorPermission, f"collaborators/{quote(login)}/permission")
            self._is_maintainer_by_login[login] = access is not None and access.permission in ("admin", "write")
        return self._is_maintainer_by_login[login]
