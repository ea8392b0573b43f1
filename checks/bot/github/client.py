"""A thin REST client on top of PyGithub. It adds typed responses, a limit on the rate of writes, and `--dry-run`."""

import json
import logging
import math
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from itertools import count
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import urlsplit

import requests
from github import GithubException
from github.Requester import Requester
from pydantic import ValidationError

from checks.bot.github.errors import BudgetSpent, GitHubUnavailable, ignore_not_found
from checks.bot.github.payloads import Payload
from checks.bot.github.retry import TIMEOUT_SECONDS, with_retries

log = logging.getLogger("checks")
Model = TypeVar("Model", bound=Payload)

PAGE_SIZE = 100  # the most that GitHub allows
_DOWNLOAD_CHUNK_BYTES = 1024 * 1024
_SECONDS_PER_MINUTE = 60
_SECONDS_PER_HOUR = 3600
_HOURLY_TO_MINUTE_LIMIT = 500 / 80  # the two limits of github.com
_LOWEST_HOURLY_LIMIT = 1000  # that of a workflow's own token


class WriteRateLimiter:
    """Keeps the writes of one account, from all threads, under GitHub's limits for a minute and for an hour."""

    def __init__(self, writes_per_minute: int) -> None:
        self._writes_per_minute = writes_per_minute
        self._recent_write_times: deque[float] = deque(maxlen=int(writes_per_minute * _HOURLY_TO_MINUTE_LIMIT))
        self._lock = threading.Lock()

    def wait_for_turn(self) -> None:
        """Raise `GitHubUnavailable` if the hour's writes are used up, since that wait is too long to sit out."""
        with self._lock:
            times = self._recent_write_times
            seconds_left = times[0] + _SECONDS_PER_HOUR - time.monotonic() if len(times) == times.maxlen else 0
            if seconds_left > 0:
                raise GitHubUnavailable(f"The bot has made the {len(times)} writes that an hour allows.", seconds_left)
            if len(times) >= self._writes_per_minute:
                oldest_expires_at = times[-self._writes_per_minute] + _SECONDS_PER_MINUTE
                time.sleep(max(0, oldest_expires_at - time.monotonic()))
            times.append(time.monotonic())


class GitHubApi:
    """The REST API of one repository. An instance must be used by one thread at a time.

    A path without a leading slash, such as `pulls/12`, is relative to `/repos/OWNER/NAME/`.
    """

    def __init__(self, requester: Requester, repository: str, rate_limiter: WriteRateLimiter, dry_run: bool) -> None:
        self.requester = requester
        self.repository = repository
        self.dry_run = dry_run
        """If true, writes are logged instead of sent."""
        self.write_count = 0
        self.request_count = 0
        self.max_request_count = math.inf
        """Any request beyond this many raises `BudgetSpent`."""
        self.before_next_write: Callable[[], None] | None = None
        """A check that runs once, just before the next write. It can raise an exception to prevent that write."""
        self._rate_limiter = rate_limiter

    @property
    def hourly_limit(self) -> int:
        """The number of requests that the token may make in an hour, according to GitHub's last response."""
        return max(self.requester.rate_limiting[1], _LOWEST_HOURLY_LIMIT)

    def get(self, model: type[Model], path: str) -> Model:
        _, data = self._get_json(path, {})
        return _parse(model, data, path)

    def get_or_none(self, model: type[Model], path: str) -> Model | None:
        """Return the resource at `path`, or None if it does not exist."""
        with ignore_not_found():
            return self.get(model, path)
        return None

    def paginate(self, model: type[Model], path: str, key: str | None = None, **query: str) -> Iterator[Model]:
        """Yield every item of a list, and request each page only when its items are needed.

        Some endpoints wrap their list in an object. `key` is then the name of the list in that object.
        """
        for page in count(1):
            headers, items = self._get_json(path, {**query, "per_page": PAGE_SIZE, "page": page})
            if key and isinstance(items, dict):
                items = items.get(key)
            if not isinstance(items, list):
                raise GitHubUnavailable(f"GitHub's response to {path} is not a list.")
            for item in items:
                yield _parse(model, item, path)
            if 'rel="next"' not in headers.get("link", ""):
                return

    def write(self, method: str, path: str, body: object = None, was_applied: Callable[[], bool] | None = None) -> None:
        """Send a POST, PATCH or DELETE request.

        A write that must not happen twice has to pass `was_applied`. If the response is lost, that function looks up
        whether GitHub applied the write, before the write is sent again.
        """
        if self.before_next_write:
            self.before_next_write()
            self.before_next_write = None
        if self.dry_run:
            log.info("Would %s %s\n%s", method, path, _format_for_dry_run(body))
            return

        def send() -> None:
            self._rate_limiter.wait_for_turn()
            self._count_request()
            status, headers, text = self.requester.requestJson(method, self._absolute_path(path), input=body)
            if status == HTTPStatus.TEMPORARY_REDIRECT and "location" in headers:  # the repository has a new name
                new_path = urlsplit(headers["location"]).path.removeprefix(urlsplit(self.requester.base_url).path)
                status, headers, text = self.requester.requestJson(method, new_path, input=body)
            if status >= HTTPStatus.MULTIPLE_CHOICES:
                raise GithubException(status, _error_body(text), headers)

        self.write_count += 1
        with_retries(f"{method} {path}", send, was_applied)

    @contextmanager
    def download(self, path: str, max_bytes: int) -> Iterator[BinaryIO | None]:
        """Download an artifact or a log into a temporary file. Yield None if it has expired or is too large."""
        with tempfile.TemporaryFile() as temporary_file:
            file = cast(BinaryIO, temporary_file)
            is_complete: bool | None = False
            with ignore_not_found():
                is_complete = with_retries(f"GET {path}", lambda: self._download_into(file, path, max_bytes))
            yield file if is_complete else None

    def _download_into(self, file: BinaryIO, path: str, max_bytes: int) -> bool:
        """Replace the content of `file` with the download, and return whether all of it arrived."""
        # GitHub redirects to a signed URL. That URL expires after a minute and rejects requests that carry a token, so
        # each attempt asks for a new one and fetches it without credentials.
        self._count_request()
        headers, _ = self.requester.requestJsonAndCheck("GET", self._absolute_path(path))
        with requests.get(headers.get("location", ""), stream=True, timeout=TIMEOUT_SECONDS) as response:
            if response.status_code == HTTPStatus.NOT_FOUND:
                return False
            response.raise_for_status()
            file.seek(0)
            file.truncate()
            for chunk in response.iter_content(_DOWNLOAD_CHUNK_BYTES):
                file.write(chunk)
                if file.tell() > max_bytes:
                    return False
        file.seek(0)
        return True

    def _get_json(self, path: str, query: Mapping[str, object]) -> tuple[dict[str, Any], Any]:
        """Return the headers and the decoded body of a response."""
        path = self._absolute_path(path)
        self._count_request()
        response = with_retries(f"GET {path}", lambda: self.requester.requestJsonAndCheck("GET", path, dict(query)))
        assert response is not None  # only a write with `was_applied` can end without a response
        return response

    def _count_request(self) -> None:
        if self.request_count >= self.max_request_count:
            raise BudgetSpent
        self.request_count += 1

    def _absolute_path(self, path: str) -> str:
        return path if path.startswith("/") else f"/repos/{self.repository}/{path}".removesuffix("/")


def _error_body(text: str) -> Any:
    """A proxy may answer with HTML, and a redirect has no body."""
    try:
        return json.loads(text)
    except ValueError:
        return None


def _format_for_dry_run(body: object) -> str:
    """Return a request's body as JSON, except that the text of a comment is shown as it is."""
    if body is None:
        return ""
    if isinstance(body, dict) and list(body) == ["body"]:
        return str(body["body"])
    return json.dumps(body, ensure_ascii=False, indent=1)


def _parse(model: type[Model], data: object, path: str) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(str(part) for part in problem["loc"])
        raise GitHubUnavailable(f"GitHub's response to {path} has an unexpected `{field}`: {problem['msg']}.") from None
