"""Lets several threads, and streams that are open together, share one EngineCore."""

import threading
from collections import deque
from collections.abc import Iterable

from engine.frontend.output_processor import CompletionState
from engine.runtime.core import EngineCore


class StepLock:
    """Whoever has the turn steps for everyone."""

    def __init__(self, engine: EngineCore) -> None:
        self._engine = engine
        self._turn = threading.Lock()
        # Held by whoever is next. Without it a thread that gives up the turn takes it again before a waiter wakes.
        self._next = threading.Lock()
        self._aborted: deque[CompletionState] = deque()

    def __enter__(self) -> None:
        """Takes the turn. Through contextlib this would be a sixth of Python's time in a step."""
        taken = False
        try:
            with self._next:
                taken = self._turn.acquire()
            self._remove_aborted()
        except BaseException:
            if taken:
                self._turn.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._remove_aborted()
        finally:
            self._turn.release()

    def abort(self, completions: Iterable[CompletionState]) -> None:
        """Never waits: the garbage collector closes a dropped stream at any moment, even in the middle of a step."""
        self._aborted.extend(completions)
        if self._turn.acquire(blocking=False):
            try:
                self._remove_aborted()
            finally:
                self._turn.release()

    def _remove_aborted(self) -> None:
        while self._aborted:
            self._engine.remove(self._aborted.popleft())
