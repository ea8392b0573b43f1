"""The refreshes that the server owes. Events merge here, and a repository is served by one worker at a time."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from checks.bot.events import Target

MOST_WAITING = 10_000  # in one repository. Past that the next sweep does the work


class Backlog:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[str, dict[Target, float]] = defaultdict(dict)
        self._busy: set[str] = set()
        self._paused: dict[str, float] = defaultdict(float)
        self._closed = False

    def __len__(self) -> int:
        with self._changed:
            return sum(map(len, self._due.values())) + len(self._busy)

    def add(self, repository: str, target: Target, delay: float) -> bool:
        """Later events never put off what is already due, so a steady stream cannot starve it."""
        with self._changed:
            waiting, due = self._due[repository], time.monotonic() + delay
            if target not in waiting and len(waiting) >= MOST_WAITING:
                return False
            waiting[target] = min(due, waiting.get(target, due))
            self._changed.notify_all()
            return True

    def pause(self, repository: str, seconds: float) -> None:
        with self._changed:
            self._paused[repository] = time.monotonic() + seconds

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    @contextmanager
    def take(self) -> Iterator[tuple[str, set[Target]] | None]:
        """One pull request, or all that has yet to be turned into pull requests. None once closed."""
        with self._changed:
            while not self._closed and (wait := self._wait()) != 0:
                self._changed.wait(wait)
            taken = None if self._closed else self._next()
        try:
            yield taken
        finally:
            with self._changed:
                self._busy.discard(taken[0] if taken else "")
                self._changed.notify_all()

    def _times(self) -> dict[str, float]:
        ready = {name: waiting for name, waiting in self._due.items() if waiting and name not in self._busy}
        return {name: max(min(waiting.values()), self._paused[name]) for name, waiting in ready.items()}

    def _wait(self) -> float | None:
        return max(0, min(times.values()) - time.monotonic()) if (times := self._times()) else None

    def _next(self) -> tuple[str, set[Target]]:
        times = self._times()
        repository = min(times, key=times.__getitem__)
        waiting = self._due[repository]
        targets: set[Target] = {target for target in waiting if not isinstance(target, int)}
        targets = targets or {min(waiting, key=waiting.__getitem__)}
        for target in targets:
            del waiting[target]
        self._busy.add(repository)
        return repository, targets
