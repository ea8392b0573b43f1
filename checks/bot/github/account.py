"""Who the bot is: a token or a GitHub App, as the environment says."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

import jwt
from github import Auth, Github

from checks.bot.github.client import TIMEOUT_SECONDS, Api, GitHubRefused, GitHubUnavailable, Pace, retried
from checks.bot.github.payloads import App, Installation, Repo, User
from checks.core.errors import CannotCheck
from checks.core.files import read_text

_WRITES_A_MINUTE = 80


class Account:
    def __init__(self, dry_run: bool) -> None:
        self._url = (os.environ.get("GITHUB_API_URL") or "https://api.github.com").rstrip("/")
        if urlsplit(self._url).scheme not in ("http", "https"):
            raise CannotCheck(f"GITHUB_API_URL is `{self._url}`.", "Give a URL such as https://HOST/api/v3.")
        writes = os.environ.get("CHECKS_WRITES_PER_MINUTE") or str(_WRITES_A_MINUTE)
        if not re.fullmatch(r"[1-9]\d{0,8}", writes):
            raise CannotCheck(f"CHECKS_WRITES_PER_MINUTE is `{writes}`.", "Give a whole number above 0.")
        self._pace, self._dry_run, self._auth = Pace(int(writes)), dry_run, _credentials()

    @property
    def is_app(self) -> bool:
        return isinstance(self._auth, Auth.AppAuth)

    @cached_property
    def login(self) -> str:
        """The author of what we post. That of an App or of Actions ends in `[bot]`."""
        api = self._api(self._auth)
        if self.is_app:
            return f"{api.get(App, '/app').slug}[bot]"
        try:
            return api.get(User, "/user").login
        except GitHubRefused as error:
            if error.status != 403:
                raise
        # An installation's token, as Actions' is, can learn its own name only from GraphQL.
        match retried("who we are", lambda: api.requester.graphql_query("query { viewer { login } }", {})):
            case (_, {"data": {"viewer": {"login": str(login)}}}):
                return login.removesuffix("[bot]") + "[bot]"
        raise GitHubUnavailable("GitHub did not say whose token this is.")

    def api(self, repository: str) -> Api:
        repository = validate_repository_name(repository)
        if not isinstance(self._auth, Auth.AppAuth):
            return self._api(self._auth, repository)
        installation = self._api(self._auth, repository).get(Installation, "installation")
        return self._api(self._auth.get_installation_auth(installation.id), repository)

    def installed(self) -> Iterator[str]:
        """The repositories that an App is installed on."""
        if isinstance(self._auth, Auth.AppAuth):
            for each in self._api(self._auth).pages(Installation, "/app/installations"):
                if not each.suspended_at:
                    api = self._api(self._auth.get_installation_auth(each.id))
                    yield from (
                        repo.full_name for repo in api.pages(Repo, "/installation/repositories", "repositories")
                    )

    def _api(self, auth: Auth.Auth, repository: str = "") -> Api:
        # PyGithub's own retry sends a POST again after a 5xx, which duplicates comments.
        github = Github(
            auth=auth,
            base_url=self._url,
            timeout=TIMEOUT_SECONDS,
            user_agent="paddock-checks",
            retry=None,
            seconds_between_requests=None,
            seconds_between_writes=None,
        )
        return Api(github.requester, repository, self._pace, self._dry_run)


def validate_repository_name(repository: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*/(?!\.\.?$)[\w.-]+", repository, re.ASCII):
        raise CannotCheck(f"`{repository}` is not a repository's name.", "Give --repo OWNER/NAME.")
    return repository


def _credentials() -> Auth.Token | Auth.AppAuth:
    app, key = (os.environ.get(name, "").strip() for name in ("CHECKS_APP_ID", "CHECKS_APP_KEY"))
    if bool(app) != bool(key):
        raise CannotCheck("Only one of CHECKS_APP_ID and CHECKS_APP_KEY is set.", "Set both, or neither.")
    if app:
        # A key pasted into a one-line setting has `\n` for its line ends.
        pem = key.replace("\\n", "\n") if "\n" in key or "-----" in key else _key_file(key)
        try:
            jwt.encode({}, pem, "RS256")
        except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
            raise CannotCheck("CHECKS_APP_KEY is not a private key.", "Give the App's PEM file, or its text.") from None
        return Auth.AppAuth(app, pem)
    token = (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN", "")).strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise CannotCheck("There is no GitHub token.", "Set GITHUB_TOKEN, or CHECKS_APP_ID and CHECKS_APP_KEY.")
    return Auth.Token(token)


def _key_file(name: str) -> str:
    """Nothing where there is no such file: the name may be a mangled key, which an error must not repeat."""
    return read_text(Path(name), "the App's key") if os.path.isfile(name) else ""  # noqa: PTH113
