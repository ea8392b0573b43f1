"""A progress bar that is shown only on a terminal, and is erased when the work is done."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(title: str, *, enabled: bool = True) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances the bar by a fraction of the work. The bar pulses until the first call."""
    if not (enabled and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console  # slow to import
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=None)
        yield lambda fraction: bar.update(task, total=1, advance=fraction)
