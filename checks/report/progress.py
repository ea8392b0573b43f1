"""Shows on standard error how a suite is getting on: a live bar on a terminal, a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from checks.model.words import Words
from checks.report.view import one_line

Update = Callable[[int, int | None, int, str], None]  # finished, collected, failed, and the running test
_LOG_EVERY_SECONDS = 15


@contextmanager
def suite_progress(name: str, say: Words) -> Iterator[Update]:
    with _bar(name, say) if sys.stderr.isatty() else _lines(name, say) as update:
        yield update


def _state(finished: int, collected: int | None, failed: int, say: Words) -> str:
    if collected is None:
        return say("progress.collecting")
    return say("progress.failing" if failed else "progress.running", finished=finished, total=collected, failed=failed)


@contextmanager
def _lines(name: str, say: Words) -> Iterator[Update]:
    print(say("progress.start", suite=name), file=sys.stderr, flush=True)
    last = time.monotonic()

    def update(finished: int, collected: int | None, failed: int, test: str) -> None:
        nonlocal last
        if time.monotonic() - last >= _LOG_EVERY_SECONDS:
            last = time.monotonic()
            print(f"{name}: {_state(finished, collected, failed, say)}", file=sys.stderr, flush=True)

    yield update


@contextmanager
def _bar(name: str, say: Words) -> Iterator[Update]:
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

        def update(finished: int, collected: int | None, failed: int, test: str) -> None:
            state = _state(finished, collected, failed, say)
            bar.update(task, total=collected, completed=finished, description=state, test=one_line(test))

        yield update
