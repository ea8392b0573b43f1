"""Shows on standard error how a suite is getting on: a live bar on a terminal, a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Literal, Protocol

from checks.core.messages import MessageCatalog
from checks.report.text import escaped

_LOG_EVERY_SECONDS = 15
_MOST_NAMED = 3


class SoFar(Protocol):
    finished: int
    collected: int | None

    @property
    def failures(self) -> Collection[str]: ...
    @property
    def running(self) -> Collection[str]: ...


Update = Callable[[SoFar], None]


@contextmanager
def suite_progress(name: str, say: MessageCatalog) -> Iterator[Update]:
    """The first failures are named as they come, since a long suite's report is minutes away."""
    if not sys.stderr.isatty():
        _print(say("progress.start", suite=name))
    named = 0

    def update(run: SoFar) -> None:
        nonlocal named
        for test in islice(run.failures, named, _MOST_NAMED):
            _print(say("progress.failed", suite=name, test=escaped(test)))
            named += 1
        show(run)

    with _shown(name, say) as show:
        yield update


def repeat_progress(name: str, why: Literal["again", "in-copy"], say: MessageCatalog) -> AbstractContextManager[Update]:
    """Of a further run of a suite's tests. There may be many, so a short one leaves nothing in a log."""
    return _shown(say(f"progress.{why}", suite=name), say)


def _shown(name: str, say: MessageCatalog) -> AbstractContextManager[Update]:
    return _bar(name, say) if sys.stderr.isatty() else _lines(name, say)


def _print(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _state(run: SoFar, say: MessageCatalog) -> str:
    if run.collected is None:
        return say("progress.collecting")
    key = "progress.failing" if run.failures else "progress.running"
    return say(key, finished=run.finished, total=run.collected, failed=len(run.failures))


@contextmanager
def _lines(name: str, say: MessageCatalog) -> Iterator[Update]:
    last = time.monotonic()

    def update(run: SoFar) -> None:
        nonlocal last
        if time.monotonic() - last >= _LOG_EVERY_SECONDS:
            last = time.monotonic()
            _print(f"{name}: {_state(run, say)}")

    yield update


@contextmanager
def _bar(name: str, say: MessageCatalog) -> Iterator[Update]:
    # Slow to import, and only a terminal needs it.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
    from rich.table import Column

    columns = (
        SpinnerColumn(),
        TextColumn(name, style="bold", markup=False),
        BarColumn(20),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        TextColumn("{task.fields[test]}", style="dim", markup=False, table_column=Column(no_wrap=True, ratio=1)),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, expand=True) as bar:
        task = bar.add_task(say("progress.collecting"), total=None, test="")

        def update(run: SoFar) -> None:
            test = escaped(next(iter(run.running), ""))
            bar.update(task, total=run.collected, completed=run.finished, description=_state(run, say), test=test)

        yield update
