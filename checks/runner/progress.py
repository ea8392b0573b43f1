"""Shows the progress of a pytest run on standard error: a live bar on a terminal, and occasional lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Literal

from checks.core.messages import MessageCatalog
from checks.core.report import SuiteResult
from checks.report.text import escaped
from checks.runner.events import RunState

_LOG_EVERY_SECONDS = 15
_MAX_FAILURES_ANNOUNCED = 3
_BAR_WIDTH = 20

ShowProgress = Callable[[RunState], None]


@contextmanager
def suite_progress(suite_name: str, say: MessageCatalog) -> Iterator[ShowProgress]:
    """Show the main run of a suite. Its first failures are announced at once, since the report may be minutes away."""
    if not sys.stderr.isatty():
        _print(say("progress.start", suite=suite_name))
    announced_count = 0

    with _progress_display(suite_name, say) as update_display:

        def show_progress(state: RunState) -> None:
            nonlocal announced_count
            for test in islice(state.failures, announced_count, _MAX_FAILURES_ANNOUNCED):
                _print(say("progress.failed", suite=suite_name, test=escaped(test)))
                announced_count += 1
            update_display(state)

        yield show_progress


def announce_result(suite: SuiteResult, say: MessageCatalog) -> None:
    """Say how a suite ended, since the report has to wait for the other suites, the proof and the mutants."""
    status = say(f"status.{suite.status}")
    _print(say("progress.finished", suite=suite.name, seconds=f"{suite.seconds:.1f}", status=status))


def announce_step(text: str) -> None:
    """Say that a step has begun which may take a while, and which has no progress of its own to show."""
    _print(text)


def extra_run_progress(
    suite_name: str, kind: Literal["again", "in-copy"], say: MessageCatalog
) -> AbstractContextManager[ShowProgress]:
    """Show a retry, or a run in a copy of the working tree. There may be many, so a short one logs nothing."""
    return _progress_display(say(f"progress.{kind}", suite=suite_name), say)


def _progress_display(title: str, say: MessageCatalog) -> AbstractContextManager[ShowProgress]:
    return _live_bar(title, say) if sys.stderr.isatty() else _log_lines(title, say)


@contextmanager
def _log_lines(title: str, say: MessageCatalog) -> Iterator[ShowProgress]:
    last_printed_at = time.monotonic()

    def show_progress(state: RunState) -> None:
        nonlocal last_printed_at
        if time.monotonic() - last_printed_at >= _LOG_EVERY_SECONDS:
            last_printed_at = time.monotonic()
            _print(f"{title}: {_describe(state, say)}")

    yield show_progress


@contextmanager
def _live_bar(title: str, say: MessageCatalog) -> Iterator[ShowProgress]:
    # rich is slow to import, and only a terminal needs it.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
    from rich.table import Column

    columns = (
        SpinnerColumn(),
        TextColumn(title, style="bold", markup=False),
        BarColumn(_BAR_WIDTH),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        TextColumn("{task.fields[test]}", style="dim", markup=False, table_column=Column(no_wrap=True, ratio=1)),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, expand=True) as bar:
        task = bar.add_task(say("progress.collecting"), total=None, test="")

        def show_progress(state: RunState) -> None:
            running_test = next(iter(state.running), "")
            bar.update(
                task,
                total=state.collected_count,
                completed=state.finished_count,
                description=_describe(state, say),
                test=escaped(running_test),
            )

        yield show_progress


def _describe(state: RunState, say: MessageCatalog) -> str:
    if state.collected_count is None:
        return say("progress.collecting")
    key = "progress.failing" if state.failures else "progress.running"
    return say(key, finished=state.finished_count, total=state.collected_count, failed=len(state.failures))


def _print(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
