"""Requests to GitHub through PyGithub, with the only retry loop, the pacing of writes, and `--dry-run`."""

import json
import logging
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any, BinaryIO, TypeVar, cast

import requests
from github import GithubException
from github.Requester import Requester
from pydantic import ValidationError

from checks.bot.github.payloads import Payload
from checks.core.errors import CannotCheck

log = logging.getLogger("checks")
T = TypeVar("T")
P = TypeVar("P", bound=Payload)

TIMEOUT_SECONDS = 30
PAGE = 100
_TRIES = 8
_FIRST_PAUSE_SECONDS = 0.1  # it doubles, so all tries take 13 s
_LIMITED_PAUSE_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 300


class GitHubUnavailable(CannotCheck):
    """GitHub gave no answer that says anything about the pull request."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause, "Try again later. Nothing that was published before has been taken back.")
        self.wait = wait  # until a rate limit ends


class GitHubRefused(CannotCheck):
    def __init__(self, what: str, error: GithubException) -> None:
        self.status, self.said = error.status, _message(error)
        super().__init__(
            f"GitHub refused {what} with {self.status}: {self.said}",
            "Check the repository's name, and that the token is valid and has the permissions in docs/bot.md.",
        )


class Pace:
    """Keeps one account's writes under GitHub's limit for a minute."""

    def __init__(self, writes_a_minute: int) -> None:
        self._times: deque[float] = deque(maxlen=writes_a_minute)
        self._lock = threading.Lock()

    def wait(self) -> None:
        with self._lock:
            if len(self._times) == self._times.maxlen:
                time.sleep(max(0, self._times[0] + 60 - time.monotonic()))
            self._times.append(time.monotonic())


def retried(what: str, attempt: Callable[[], T], landed: Callable[[], bool] | None = None) -> T | None:
    """After a failure that leaves it unknown whether a write was stored, `landed` looks before it is sent again."""
    for tries in count(1):
        try:
            return attempt()
        except GithubException as error:
            limit, cause = _rate_limit(error), f"{error.status} {_message(error)}"
            if limit is None and error.status < 500:
                raise GitHubRefused(what, error) from None
        except (requests.RequestException, json.JSONDecodeError) as error:
            limit, cause = None, type(error).__name__  # its text may hold a signed URL
        pause = _FIRST_PAUSE_SECONDS * 2 ** (tries - 1) if limit is None else limit
        if tries == _TRIES or pause > _LONGEST_PAUSE_SECONDS:
            raise GitHubUnavailable(f"GitHub did not answer {what}: {cause}.", limit or 0)
        time.sleep(pause)
        if limit is None and landed and landed():
            break
    return None


def _message(error: GithubException) -> str:
    return str(error.data.get("message", "")) if isinstance(error.data, dict) else ""


def _rate_limit(error: GithubException) -> float | None:
    """How long GitHub asks us to wait. None for any other error, such as a 403 for a missing permission."""
    headers = {name.lower(): str(value) for name, value in (error.headers or {}).items()}
    if error.status not in (403, 429):
        return None
    if headers.get("retry-after", "").isdigit():
        return int(headers["retry-after"])
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdigit():
        return max(0, int(headers["x-ratelimit-reset"]) - time.time()) + 1
    return _LIMITED_PAUSE_SECONDS if error.status == 429 or "rate limit" in _message(error).lower() else None


class Api:
    """One repository's API, for one thread at a time. A path without a leading slash is inside the repository."""

    def __init__(self, requester: Requester, repository: str, pace: Pace, dry_run: bool) -> None:
        self.requester = requester
        self.repository = repository
        self.dry_run = dry_run
        self.writes = 0
        self.before_next_write: Callable[[], None] | None = None
        self._pace = pace

    def get(self, model: type[P], path: str) -> P:
        return _parsed(model, self._read(path, {})[1], path)

    def find(self, model: type[P], path: str) -> P | None:
        with absent_is_fine():
            return self.get(model, path)
        return None

    def pages(self, model: type[P], path: str, key: str | None = None, **parameters: str) -> Iterator[P]:
        """Every item of a list, which some routes wrap in an object under `key`. Pages are read as they are needed."""
        for page in count(1):
            headers, data = self._read(path, {**parameters, "per_page": PAGE, "page": page})
            items = data.get(key) if key and isinstance(data, dict) else data
            if not isinstance(items, list):
                raise GitHubUnavailable(f"GitHub's answer to {path} is not a list.")
            yield from (_parsed(model, item, path) for item in items)
            if 'rel="next"' not in headers.get("link", ""):
                return

    def write(self, verb: str, path: str, body: object = None, landed: Callable[[], bool] | None = None) -> None:
        """A write that must not happen twice has to give `landed`."""
        if self.before_next_write:
            self.before_next_write()
            self.before_next_write = None
        if self.dry_run:
            shown = body["body"] if isinstance(body, dict) and list(body) == ["body"] else _json(body)
            log.info("Would %s %s\n%s", verb, path, shown)
            return

        def attempt() -> None:
            self._pace.wait()
            self.requester.requestJsonAndCheck(verb, self._url(path), input=body)

        self.writes += 1
        retried(f"{verb} {path}", attempt, landed)

    @contextmanager
    def download(self, path: str, limit: int) -> Iterator[BinaryIO | None]:
        """None where it has expired, or is larger than `limit` bytes."""

        def attempt() -> bool:
            # The address lasts a minute and refuses our token, so each try asks for a new one and sends none.
            headers, _ = self.requester.requestJsonAndCheck("GET", self._url(path))
            with requests.get(headers.get("location", ""), stream=True, timeout=TIMEOUT_SECONDS) as response:
                if response.status_code == 404:
                    return False
                response.raise_for_status()
                file.seek(0)
                file.truncate()
                for chunk in response.iter_content(1 << 20):
                    if file.write(chunk) and file.tell() > limit:
                        return False
            file.seek(0)
            return True

        with tempfile.TemporaryFile() as file:
            whole: bool | None = False
            with absent_is_fine():
                whole = retried(f"GET {path}", attempt)
            yield cast(BinaryIO, file) if whole else None

    def _url(self, path: str) -> str:
        return path if path.startswith("/") else f"/repos/{self.repository}/{path}"

    def _read(self, path: str, parameters: Mapping[str, object]) -> tuple[dict[str, Any], Any]:
        url = self._url(path)
        answer = retried(f"GET {url}", lambda: self.requester.requestJsonAndCheck("GET", url, {**parameters}))
        return answer or ({}, None)


@contextmanager
def absent_is_fine() -> Iterator[None]:
    try:
        yield
    except GitHubRefused as error:
        if error.status not in (404, 410):
            raise


def _json(body: object) -> str:
    return "" if body is None else json.dumps(body, ensure_ascii=False, indent=1)


def _parsed(model: type[P], data: object, path: str) -> P:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise GitHubUnavailable(f"GitHub's answer to {path} cannot be read: `{where}`: {problem['msg']}.") from None
