"""Lets several threads, and several open streams, share one EngineCore."""

import threading
from collections import deque
from collections.abc import Iterable

from engine.frontend.output_processor import CompletionState
from engine.runtime.core import EngineCore


class StepLock:
    """A lock around the engine core. Whichever caller holds it runs a step for every caller's requests.

    `__enter__` and `__exit__` are written out because, through contextlib, they took a sixth of a step's Python time.
    """

    def __init__(self, engine: EngineCore) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        # The thread that is next in line holds this while it waits. Without it, a thread that releases `_lock` would
        # acquire it again before a waiting thread wakes.
        self._next_in_line = threading.Lock()
        self._aborted: deque[CompletionState] = deque()

    def __enter__(self) -> None:
        acquired = False
        try:
            with self._next_in_line:
                acquired = self._lock.acquire()
            self._remove_aborted()
        except BaseException:
            if acquired:
                self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._remove_aborted()
        finally:
            self._lock.release()

    def abort(self, completions: Iterable[CompletionState]) -> None:
        """Removes the completions now if the lock is free, and otherwise when its holder releases it.

        This method must never wait, because the garbage collector may close a dropped stream at any moment, even in the
        middle of a step on the thread that holds the lock.
        """
        self._aborted.extend(completions)
        if self._lock.acquire(blocking=False):
            try:
                self._remove_aborted()
            finally:
                self._lock.release()

    def _remove_aborted(self) -> None:
        while self._aborted:
            self._engine.remove(self._aborted.popleft())
