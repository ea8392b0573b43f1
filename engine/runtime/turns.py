"""Lets several threads, and streams that are open together, share one Engine."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from engine.runtime.completion import Completion
from engine.runtime.core import Engine


class Turns:
    """Whoever has the turn steps for everyone."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._turn = threading.Lock()
        # Held by whoever is next. Without it a thread that gives up the turn takes it again before a waiter wakes.
        self._next = threading.Lock()
        self._aborted: deque[Completion] = deque()

    @contextmanager
    def take(self) -> Iterator[None]:
        with ExitStack() as turn:
            with self._next:
                turn.enter_context(self._turn)
            self._remove_aborted()
            yield
            self._remove_aborted()

    def abort(self, completions: Iterable[Completion]) -> None:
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
