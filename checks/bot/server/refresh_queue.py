"""The thread-safe queue of the pull requests that the server still has to refresh.

A target is queued only once, so a burst of events for one pull request leads to one refresh. Only one worker at a
time gets work for a repository, because its pull requests share one clone and one API client.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from checks.bot.events import RefreshTarget

_MAX_TARGETS_PER_REPOSITORY = 10_000  # further events are dropped, and the periodic refresh makes up for them


@dataclass(frozen=True)
class WorkItem:
    repository: str
    targets: set[RefreshTarget]
    """Either the number of one pull request, or targets that first have to be resolved into such numbers."""


@dataclass
class _RepositoryQueue:
    """The waiting targets of one repository. Times are values of `time.monotonic()`."""

    due_times: dict[RefreshTarget, float] = field(default_factory=dict)
    paused_until: float = 0
    has_worker: bool = False

    @property
    def ready_time(self) -> float:
        return max(min(self.due_times.values()), self.paused_until)

    def pop_targets(self) -> set[RefreshTarget]:
        """Remove and return every target that is not a number yet, or else the pull request that is due first.

        Targets are resolved first and together, so that all events of one pull request merge before it is refreshed.
        """
        targets: set[RefreshTarget] = {target for target in self.due_times if not isinstance(target, int)}
        if not targets:
            targets = {min(self.due_times, key=lambda target: self.due_times[target])}
        for target in targets:
            del self.due_times[target]
        return targets


class RefreshQueue:
    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._queues: dict[str, _RepositoryQueue] = defaultdict(_RepositoryQueue)
        self._closed = False

    def __len__(self) -> int:
        """Return the number of targets that are waiting, plus the number of work items in progress."""
        with self._condition:
            waiting = sum(len(queue.due_times) for queue in self._queues.values())
            in_progress = sum(queue.has_worker for queue in self._queues.values())
            return waiting + in_progress

    def add(self, repository: str, target: RefreshTarget, delay_seconds: float) -> bool:
        """Queue a target, and return False if the queue is full.

        A target that is already waiting is never postponed, so a steady stream of events cannot starve it.
        """
        due_time = time.monotonic() + delay_seconds
        with self._condition:
            due_times = self._queues[repository].due_times
            if target in due_times:
                due_time = min(due_time, due_times[target])
            elif len(due_times) >= _MAX_TARGETS_PER_REPOSITORY:
                return False
            due_times[target] = due_time
            self._condition.notify_all()
            return True

    def pause(self, repository: str, seconds: float) -> None:
        """Hand out no work for a repository during the next `seconds`."""
        with self._condition:
            self._queues[repository].paused_until = time.monotonic() + seconds

    def close(self) -> None:
        with self._condition:
            self._closed = True
            self._condition.notify_all()

    @contextmanager
    def take(self) -> Iterator[WorkItem | None]:
        """Wait for work, and reserve its repository for the `with` block. Yield None once the queue is closed."""
        item = self._wait_for_work()
        try:
            yield item
        finally:
            if item:
                with self._condition:
                    self._queues[item.repository].has_worker = False
                    self._condition.notify_all()

    def _wait_for_work(self) -> WorkItem | None:
        with self._condition:
            while not self._closed:
                available = [name for name, queue in self._queues.items() if queue.due_times and not queue.has_worker]
                if not available:
                    self._condition.wait()
                    continue
                repository = min(available, key=lambda name: self._queues[name].ready_time)
                queue = self._queues[repository]
                seconds_left = queue.ready_time - time.monotonic()
                if seconds_left <= 0:
                    queue.has_worker = True
                    return WorkItem(repository, queue.pop_targets())
                self._condition.wait(seconds_left)
            return None
