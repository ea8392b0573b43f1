"""The account that the bot acts as. Environment variables give it either a token or a GitHub App's key."""

import os
import re
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

import jwt
from github import Auth, Github

from checks.bot.github.client import GitHubApi, WriteRateLimiter
from checks.bot.github.errors import GitHubRefused, GitHubUnavailable
from checks.bot.github.payloads import BOT_LOGIN_SUFFIX, App, Installation, Repo, User
from checks.bot.github.retry import TIMEOUT_SECONDS, with_retries
from checks.core.errors import CannotCheck
from checks.core.files import read_text

_DEFAULT_API_URL = "https://api.github.com"
_DEFAULT_WRITES_PER_MINUTE = 80  # the limit of github.com
# Matches `acme/calc`. The name may not be `.` or `..`, which would change the path of a request.
_REPOSITORY_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/(?!\.\.?$)(?P<name>[\w.-]+)", re.ASCII)
# Matches `80`: a positive number of at most nine digits.
_POSITIVE_NUMBER = re.compile(r"[1-9]\d{0,8}")
# Matches `ghp_abc123`: printable ASCII without spaces, which is safe to send in an HTTP header.
_TOKEN = re.compile(r"[!-~]+")


class Account:
    """Signs in to GitHub, and creates an API client for each repository."""

    def __init__(self, dry_run: bool) -> None:
        self._dry_run = dry_run
        self._api_url = _read_api_url()
        self._rate_limiter = WriteRateLimiter(_read_writes_per_minute())
        self._auth = _read_credentials()

    @property
    def has_app_key(self) -> bool:
        return isinstance(self._auth, Auth.AppAuth)

    @cached_property
    def login(self) -> str:
        """The login that GitHub shows as the author of the bot's comments."""
        api = self._create_api(self._auth)
        if self.has_app_key:
            return api.get(App, "/app").slug + BOT_LOGIN_SUFFIX
        try:
            return api.get(User, "/user").login
        except GitHubRefused as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
        return _installation_token_login(api)

    def repository_api(self, repository: str) -> GitHubApi:
        """Return a client for the repository `OWNER/NAME`."""
        validate_repository_name(repository)
        api = self._create_api(self._auth, repository)
        if not isinstance(self._auth, Auth.AppAuth):
            return api
        # An App's key can only ask for tokens. Everything else needs the token of the App's installation.
        installation = api.get(Installation, "installation")
        return self._create_api(self._auth.get_installation_auth(installation.id), repository)

    def installed_at(self, repository: str) -> datetime | None:
        """Return when the App was installed for the repository. With a token, that is not known."""
        if not self.has_app_key:
            return None
        return self._create_api(self._auth, repository).get(Installation, "installation").created_at

    def workflow_token_api(self, repository: str) -> GitHubApi | None:
        """Return a client with the workflow's own token, if the bot runs as an App in GitHub Actions."""
        token = os.environ.get("GITHUB_TOKEN", "").strip()
        if self.has_app_key and os.environ.get("GITHUB_ACTIONS") == "true" and _TOKEN.fullmatch(token):
            return self._create_api(Auth.Token(token), repository)
        return None

    def installed_repositories(self) -> Iterator[str]:
        """Yield the full name of each repository that the App is installed on. With a token, there are none."""
        if not isinstance(self._auth, Auth.AppAuth):
            return
        for installation in self._create_api(self._auth).paginate(Installation, "/app/installations"):
            if installation.suspended_at:
                continue
            api = self._create_api(self._auth.get_installation_auth(installation.id))
            for repository in api.paginate(Repo, "/installation/repositories", key="repositories"):
                yield repository.full_name

    def _create_api(self, auth: Auth.Auth, repository: str = "") -> GitHubApi:
        github = Github(
            auth=auth,
            base_url=self._api_url,
            timeout=TIMEOUT_SECONDS,
            user_agent="paddock-checks",
            retry=None,  # PyGithub would send a POST again after a server error, and so duplicate comments
            seconds_between_requests=None,
            seconds_between_writes=None,
        )
        return GitHubApi(github.requester, repository, self._rate_limiter, self._dry_run)


def validate_repository_name(repository: str) -> None:
    if not _REPOSITORY_NAME.fullmatch(repository):
        raise CannotCheck(f"`{repository}` is not a repository's name.", "Pass it as --repo OWNER/NAME.")


def _installation_token_login(api: GitHubApi) -> str:
    """Return the login of an App installation's token, such as that of GitHub Actions. Only GraphQL reveals it."""
    query = "query { viewer { login } }"
    response = with_retries("the query for the token's login", lambda: api.requester.graphql_query(query, {}))
    match response:
        case (_, {"data": {"viewer": {"login": str(login)}}}):
            return login.removesuffix(BOT_LOGIN_SUFFIX) + BOT_LOGIN_SUFFIX
    raise GitHubUnavailable("GitHub did not say which account the token belongs to.")


def _read_api_url() -> str:
    url = (os.environ.get("GITHUB_API_URL") or _DEFAULT_API_URL).rstrip("/")
    if not _is_http_url(url):
        raise CannotCheck(
            f"GITHUB_API_URL is `{url}`, which is not an HTTP URL.", "Set it to a URL such as https://HOST/api/v3."
        )
    return url


def _is_http_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:  # the host or the port is malformed
        return False


def _read_writes_per_minute() -> int:
    value = os.environ.get("CHECKS_WRITES_PER_MINUTE")
    if not value:
        return _DEFAULT_WRITES_PER_MINUTE
    if not _POSITIVE_NUMBER.fullmatch(value):
        raise CannotCheck(f"CHECKS_WRITES_PER_MINUTE is `{value}`.", "Set it to a whole number above 0.")
    return int(value)


def _read_credentials() -> Auth.Token | Auth.AppAuth:
    """Return the App's credentials if they are set, and otherwise the token."""
    app_id = os.environ.get("CHECKS_APP_ID", "").strip()
    app_key = os.environ.get("CHECKS_APP_KEY", "").strip()
    if app_id and app_key:
        return Auth.AppAuth(app_id, _read_private_key(app_key))
    if app_id or app_key:
        raise CannotCheck(
            "Only one of CHECKS_APP_ID and CHECKS_APP_KEY is set.",
            "Set both to act as a GitHub App, or neither to use GITHUB_TOKEN.",
        )
    token = (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN", "")).strip()
    if not token:
        raise CannotCheck("There is no GitHub token.", "Set GITHUB_TOKEN, or CHECKS_APP_ID and CHECKS_APP_KEY.")
    if not _TOKEN.fullmatch(token):
        raise CannotCheck(
            "The GitHub token contains a space, a line break or a character that is not ASCII.",
            "Set GITHUB_TOKEN to the token alone, without a prefix such as `Bearer`.",
        )
    return Auth.Token(token)


def _read_private_key(value: str) -> str:
    """Return the PEM text of CHECKS_APP_KEY, whose value is either that text or the path of a file.

    The error never quotes the value, because a value that is not understood may still be a damaged secret key.
    """
    pem = value.replace("\\n", "\n")  # a key that was pasted into a one-line setting has `\n` for its newlines
    # Unlike `Path.is_file`, this does not raise an error that quotes the value when it is too long to be a path.
    is_file = os.path.isfile(value)  # noqa: PTH113
    if is_file:
        pem = read_text(Path(value), "the App's key")
    try:
        jwt.encode({}, pem, "RS256")
    except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
        if is_file:
            cause = "The file that CHECKS_APP_KEY names is not a private key, or is incomplete or encrypted."
        else:
            cause = "CHECKS_APP_KEY is not a private key, and there is no file at that path."
        raise CannotCheck(cause, "Set it to the path of the App's PEM file, or to that file's text.") from None
    return pem
