"""The threads that work off the server's backlog, and the sweep that makes up for lost events."""

import threading
from collections import Counter
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Gauge, Histogram
from prometheus_client import Counter as Total

from checks.bot.events import AllPullRequests, Target, pull_request_numbers
from checks.bot.github.account import Account
from checks.bot.github.client import GitHubUnavailable, log
from checks.bot.pull_request_context import RepoSession
from checks.bot.reconcile import reconcile
from checks.bot.server.backlog import Backlog
from checks.core.errors import CannotCheck
from checks.core.messages import Lang

SWEEP_SECONDS = 30 * 60
_THREADS = 4
_MOST_RETRIES = 8  # after 1, 2, 4 ... seconds, and then the sweep takes over
_STOP_SECONDS = 10


class Workers:
    """`repositories` are the only ones served. An App that names none serves all that it is installed on."""

    def __init__(self, account: Account, repositories: Sequence[str], lang: Lang | None, settle: float) -> None:
        self._account, self._lang, self._settle = account, lang, settle
        self._repositories = [name.lower() for name in repositories]
        self._backlog, self._stopping = Backlog(), threading.Event()
        self._sites: dict[str, RepoSession] = {}
        self._failures: Counter[tuple[str, Target]] = Counter()
        jobs = [self._sweep, *[self._context] * _THREADS]
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]
        self.registry = CollectorRegistry()
        self._refreshes = Total("checks_refreshes", "Refreshes, by result", ["result"], registry=self.registry)
        self._writes = Total("checks_writes", "Writes to GitHub", registry=self.registry)
        self._seconds = Histogram("checks_refresh_seconds", "Time for one refresh", registry=self.registry)
        self._swept = Gauge("checks_last_sweep_timestamp_seconds", "When a sweep last began", registry=self.registry)
        Gauge("checks_backlog", "Refreshes owed", registry=self.registry).set_function(lambda: len(self._backlog))

    @property
    def healthy(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """What is still owed is dropped: the next start sweeps."""
        self._stopping.set()
        self._backlog.close()
        for thread in self._threads:
            thread.join(_STOP_SECONDS / len(self._threads))
        for session in list(self._sites.values()):
            session.close()

    def wake(self, repository: str, target: Target) -> bool:
        served = not self._repositories or repository.lower() in self._repositories
        return served and self._backlog.add(repository.lower(), target, self._settle)

    def _sweep(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                for repository in self._repositories or self._account.installed():
                    self._backlog.add(repository.lower(), AllPullRequests(), 0)
                self._swept.set_to_current_time()
                pause = SWEEP_SECONDS
            except CannotCheck as error:
                log.warning("%s", error.cause)
                pause = 60

    def _context(self) -> None:
        while True:
            with self._backlog.take() as taken:
                if taken is None:
                    return
                repository, targets = taken
                try:
                    self._serve(repository, targets)
                    for target in targets:
                        self._failures.pop((repository, target), None)
                except GitHubUnavailable as error:
                    self._failed(repository, error.cause)
                    self._retry(repository, targets, error.wait)
                except CannotCheck as error:
                    self._failed(repository, error.cause)
                    self._forget(repository)  # it may have been installed anew, or moved
                except Exception:  # one pull request must not stop the service of all others
                    log.exception("%s: a fault in Paddock itself", repository)
                    self._refreshes.labels("fault").inc()

    def _serve(self, repository: str, targets: set[Target]) -> None:
        if repository not in self._sites:
            self._sites[repository] = RepoSession(self._account, repository, self._lang)
        session, (first, *_) = self._sites[repository], targets
        if not isinstance(first, int):
            for number in pull_request_numbers(session.api, targets):
                self._backlog.add(repository, number, 0 if AllPullRequests() in targets else self._settle)
            return
        writes = session.api.writes
        with self._seconds.time():
            outcome = reconcile(session, first)
        self._writes.inc(session.api.writes - writes)
        for error in outcome.unwritten:
            if isinstance(error, GitHubUnavailable):
                raise error
        self._refreshes.labels("refused" if outcome.unwritten else "done").inc()
        log.info("%s#%s: %s writes", repository, first, session.api.writes - writes)

    def _failed(self, repository: str, cause: str) -> None:
        log.warning("%s: %s", repository, cause)
        self._refreshes.labels("failed").inc()

    def _retry(self, repository: str, targets: set[Target], limited_for: float) -> None:
        self._backlog.pause(repository, limited_for)
        for target in targets:
            failures = self._failures.pop((repository, target), 0)
            if failures < _MOST_RETRIES:
                self._failures[repository, target] = failures + 1
                self._backlog.add(repository, target, 2**failures)

    def _forget(self, repository: str) -> None:
        if session := self._sites.pop(repository, None):
            session.close()
