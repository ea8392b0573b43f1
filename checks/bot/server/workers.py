"""The server's background threads.

The worker threads refresh the pull requests in the queue. One more thread queues a sweep of each repository at
start-up and then at intervals, which makes up for any event that was lost.
"""

import threading
from collections.abc import Sequence
from itertools import takewhile

from checks.bot.events import AllPullRequests, MergeGroup, RefreshTarget, pull_request_numbers
from checks.bot.github.account import Account
from checks.bot.github.client import log
from checks.bot.github.errors import BudgetSpent, GitHubUnavailable
from checks.bot.reconcile import reconcile
from checks.bot.repo_session import RepoSession
from checks.bot.server.metrics import WorkerMetrics
from checks.bot.server.refresh_queue import RefreshQueue, WorkItem
from checks.bot.sweep import open_sweep
from checks.core.errors import CannotCheck
from checks.core.messages import Lang

_WORKER_COUNT = 4
_SWEEPS_PER_HOUR = 2
_FAILED_SWEEP_RETRY_SECONDS = 60
_MAX_RETRIES = 8  # after 1, 2, 4, ... seconds. A refresh that still fails is left to the next sweep.
_SHUTDOWN_SECONDS = 10


class Workers:
    def __init__(self, account: Account, repositories: Sequence[str], lang: Lang | None, settle_seconds: float) -> None:
        """Only `repositories` are served. If there are none, an App serves every repository that it is installed on.

        A refresh starts `settle_seconds` after its first event, so that one refresh covers a burst of events.
        """
        self._account = account
        self._repositories = [name.lower() for name in repositories]
        self._lang = lang
        self._settle_seconds = settle_seconds

        self._queue = RefreshQueue()
        self._sessions: dict[str, RepoSession] = {}
        self._retry_counts: dict[tuple[str, RefreshTarget], int] = {}
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._run_sweeps, daemon=True)]
        for _ in range(_WORKER_COUNT):
            self._threads.append(threading.Thread(target=self._run_worker, daemon=True))
        self.metrics = WorkerMetrics(queue_length=lambda: len(self._queue))

    @property
    def healthy(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Stop the threads and delete the clones. Queued work is dropped, because the next start-up sweeps."""
        self._stopping.set()
        self._queue.close()
        for thread in self._threads:
            thread.join(_SHUTDOWN_SECONDS / len(self._threads))
        for session in list(self._sessions.values()):
            session.close()

    def schedule(self, repository: str, target: RefreshTarget) -> bool:
        """Queue a refresh. Return False if the repository is not served, or its queue is full."""
        repository = repository.lower()
        if self._repositories and repository not in self._repositories:
            return False
        return self._queue.add(repository, target, self._settle_seconds)

    def _run_sweeps(self) -> None:
        pause_seconds = 0
        while not self._stopping.wait(pause_seconds):
            try:
                for repository in self._repositories or self._account.installed_repositories():
                    self._queue.add(repository.lower(), AllPullRequests(), delay_seconds=0)
            except CannotCheck as error:
                log.warning("%s", error.cause)
                pause_seconds = _FAILED_SWEEP_RETRY_SECONDS
            else:
                self.metrics.last_sweep.set_to_current_time()
                pause_seconds = 3600 // _SWEEPS_PER_HOUR

    def _run_worker(self) -> None:
        while True:
            with self._queue.take() as item:
                if item is None:
                    return
                self._process_and_handle_errors(item)

    def _process_and_handle_errors(self, item: WorkItem) -> None:
        try:
            self._process(item)
        except GitHubUnavailable as error:
            self._record_failure(item.repository, error)
            self._queue.pause(item.repository, error.retry_after)
            self._schedule_retries(item)
        except CannotCheck as error:
            self._record_failure(item.repository, error)
            self._close_session(item.repository)  # the App may have been reinstalled, or the repository moved
        except Exception:  # a bug that one pull request triggers must not stop the service for all others
            log.exception("%s: the refresh failed because of a bug in Paddock", item.repository)
            self.metrics.refreshes.labels("fault").inc()
        else:
            for target in item.targets:
                self._retry_counts.pop((item.repository, target), None)

    def _process(self, item: WorkItem) -> None:
        if item.repository not in self._sessions:
            self._sessions[item.repository] = RepoSession(self._account, item.repository, self._lang)
        session = self._sessions[item.repository]

        match list(item.targets):
            case [int(number)]:
                self._refresh(session, number)
            case _:
                for number in pull_request_numbers(session.api, item.targets):
                    self._queue.add(item.repository, number, self._settle_seconds)
                for target in item.targets:
                    if isinstance(target, MergeGroup):
                        self._refresh(session, target)
                if AllPullRequests() in item.targets:
                    self._sweep(session, item.repository)

    def _sweep(self, session: RepoSession, repository: str) -> None:
        with open_sweep(session, _SWEEPS_PER_HOUR) as targets:
            for target in takewhile(lambda _: not self._stopping.is_set(), targets):
                try:
                    self._refresh(session, target)
                except BudgetSpent:
                    raise
                except Exception as error:  # the queue reports the error and retries, and the others need not wait
                    self._queue.add(repository, target, delay_seconds=0)
                    if isinstance(error, GitHubUnavailable) and error.retry_after:
                        raise

    def _refresh(self, session: RepoSession, number: int | MergeGroup) -> None:
        writes_before = session.api.write_count
        with self.metrics.refresh_seconds.time():
            outcome = reconcile(session, number)
        write_count = session.api.write_count - writes_before
        self.metrics.writes.inc(write_count)

        for error in outcome.write_errors:
            if isinstance(error, GitHubUnavailable):
                raise error  # so that the refresh is retried
        self.metrics.refreshes.labels("refused" if outcome.write_errors else "done").inc()
        log.info("%s#%s: refreshed with %s writes", session.api.repository, number, write_count)

    def _record_failure(self, repository: str, error: CannotCheck) -> None:
        log.warning("%s: %s", repository, error.cause)
        self.metrics.refreshes.labels("failed").inc()

    def _schedule_retries(self, item: WorkItem) -> None:
        for target in item.targets:
            retries = self._retry_counts.pop((item.repository, target), 0)
            if retries < _MAX_RETRIES:
                self._retry_counts[item.repository, target] = retries + 1
                self._queue.add(item.repository, target, delay_seconds=2**retries)

    def _close_session(self, repository: str) -> None:
        session = self._sessions.pop(repository, None)
        if session:
            session.close()
