"""The only loop that retries requests to GitHub. It backs off after server errors and waits out rate limits."""

import json
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

import requests
from github import GithubException

from checks.bot.github.errors import GitHubRefused, GitHubUnavailable

T = TypeVar("T")

TIMEOUT_SECONDS = 30
_MAX_ATTEMPTS = 8
_FIRST_BACKOFF_SECONDS = 0.1  # it doubles after each attempt, so the pauses add up to 13 s
_DEFAULT_RATE_LIMIT_SECONDS = 60  # what GitHub's documentation advises when a response gives no time
_MAX_PAUSE_SECONDS = 300


def with_retries(request: str, send: Callable[[], T], was_applied: Callable[[], bool] | None = None) -> T | None:
    """Call `send` until it succeeds, and return its result. `request` names the request in error messages.

    After a server error or a dropped connection, GitHub may have applied a write all the same. If `was_applied` then
    returns true, the write is not sent again and the result is None.
    """
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        rate_limit_seconds = None
        try:
            return send()
        except GithubException as error:
            rate_limit_seconds = _seconds_until_rate_limit_ends(error)
            if rate_limit_seconds is None and error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                raise GitHubRefused(request, error.status, _error_message(error)) from None
            cause = f"{error.status} {_error_message(error)}"
        except (requests.RequestException, json.JSONDecodeError) as error:
            cause = type(error).__name__  # the error's text may hold a signed download URL, which is a secret

        backoff_seconds = _FIRST_BACKOFF_SECONDS * 2 ** (attempt - 1)
        pause = backoff_seconds if rate_limit_seconds is None else rate_limit_seconds
        if attempt == _MAX_ATTEMPTS or pause > _MAX_PAUSE_SECONDS:
            break
        time.sleep(pause)
        # GitHub never applies a request that it rejects for a rate limit.
        if rate_limit_seconds is None and was_applied and was_applied():
            return None
    raise GitHubUnavailable(f"GitHub did not answer {request}: {cause}.", retry_after=rate_limit_seconds or 0)


def _error_message(error: GithubException) -> str:
    if not isinstance(error.data, dict):
        return ""
    return str(error.data.get("message", ""))


def _seconds_until_rate_limit_ends(error: GithubException) -> float | None:
    """Return how long GitHub asks the client to wait, or None for another error, such as a missing permission."""
    if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.TOO_MANY_REQUESTS):
        return None
    headers = {name.lower(): str(value) for name, value in (error.headers or {}).items()}

    retry_after = headers.get("retry-after", "")
    if retry_after.isdigit():
        return int(retry_after)
    reset_time = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset_time.isdigit():
        return max(0, int(reset_time) - time.time()) + 1  # the header is rounded to whole seconds
    if error.status == HTTPStatus.TOO_MANY_REQUESTS or "rate limit" in _error_message(error).lower():
        return _DEFAULT_RATE_LIMIT_SECONDS
    return None
