"""The bot's connection to one repository, which lasts from one pull request to the next."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from checks.bot.github.account import Account
from checks.bot.github.clone import LocalClone
from checks.core.messages import Lang

T = TypeVar("T")
_MAX_CACHED_DOWNLOADS = 64


class RepoSession:
    """A repository's API client, clone and downloads. They only save time, so a session can be closed at any point."""

    def __init__(self, account: Account, repository: str, lang: Lang | None = None) -> None:
        self.account = account
        self.api = account.repository_api(repository)
        self.lang = lang
        """The language from `--lang`, which overrides the policy's."""
        self._clone: LocalClone | None = None
        self._downloads: OrderedDict[Hashable, Any] = OrderedDict()

    def clone(self, url: str) -> LocalClone:
        """Return the session's clone, which is created from `url` on the first call."""
        if self._clone is None:
            self._clone = LocalClone(self.api, url)
        return self._clone

    def cached_download(self, key: Hashable, download: Callable[[], T]) -> T:
        """Return the result of `download`, or that of a recent call with the same key.

        Use this only for what never changes under its ID, such as an artifact or the log of a finished job.
        """
        if key not in self._downloads:
            self._downloads[key] = download()
        self._downloads.move_to_end(key)
        if len(self._downloads) > _MAX_CACHED_DOWNLOADS:
            self._downloads.popitem(last=False)  # the least recently used
        return cast(T, self._downloads[key])

    def close(self) -> None:
        if self._clone:
            self._clone.close()
        self._clone = None
