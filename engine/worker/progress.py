"""A progress bar that is shown only on a terminal, and is gone when done."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes each share of the work done. Until that is called, the bar only pulses."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=None)
        yield lambda share: bar.update(task, total=1, advance=share)
