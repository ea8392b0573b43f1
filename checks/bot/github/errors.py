"""The two ways in which a request to GitHub fails. Neither says anything about the quality of a pull request."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from checks.core.errors import CannotCheck

_REMEDY_BY_STATUS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "Check that the token has not expired, or that CHECKS_APP_KEY belongs to CHECKS_APP_ID.",
    # GitHub also answers with 404 for a private repository that the token may not see.
    HTTPStatus.NOT_FOUND: "Check the repository's name and any --pr, and that the token or the App has access to it.",
}
_DEFAULT_REMEDY = "Check the repository's name, and that the token is valid and has the permissions in docs/bot.md."


class GitHubError(CannotCheck):
    """A request to GitHub failed. The bot never turns this into a verdict."""


class GitHubUnavailable(GitHubError):
    """GitHub gave no usable answer, so the same request may succeed later."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause, "Try again later. What the bot published earlier is still in place.")
        self.retry_after = retry_after
        """The seconds until GitHub's rate limit ends, or 0 if no rate limit caused the error."""


class GitHubRefused(GitHubError):
    """GitHub answered with a 4xx status, so sending the same request again would not help."""

    def __init__(self, request: str, status: int, github_message: str) -> None:
        super().__init__(
            f"GitHub refused {request} with status {status}: {github_message}",
            _REMEDY_BY_STATUS.get(status, _DEFAULT_REMEDY),
        )
        self.status = status
        self.github_message = github_message


class BudgetSpent(Exception):
    """A sweep has made all the requests that it may. A refresh can stop at any point, and the next one completes it."""


@contextmanager
def ignore_statuses(*statuses: HTTPStatus) -> Iterator[None]:
    """Leave the `with` block silently if GitHub refuses a request with one of `statuses`."""
    try:
        yield
    except GitHubRefused as error:
        if error.status not in statuses:
            raise


@contextmanager
def ignore_not_found() -> Iterator[None]:
    """Leave the `with` block silently if a requested resource does not exist, or has expired."""
    with ignore_statuses(HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        yield
