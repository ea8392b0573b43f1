"""A process tree that cannot outlive its `with` block, or the process that started it.

Run as a script with a mark and a process id, this module kills such a tree. The watchdog does that.
"""

import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

import psutil

_GRACE_SECONDS = 2  # for fixtures to tear down and for coverage to be saved
# The shell reads the child's id, waits for the end of its input, and then executes its arguments with that id.
_WATCHDOG_SCRIPT = 'read -r child; read -r nothing; exec "$@" $child'


@contextmanager
def process_tree(
    command: Sequence[str], folder: Path, env: Mapping[str, str], log: Path, printed: Path | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Its output goes to `log`, or its standard output to `printed`."""
    # A daemon leaves both the process group and its parent, but it keeps its environment.
    mark = f"CHECKS_RUN_{uuid.uuid4().hex.upper()}"
    with _watchdog(mark) as watch:
        with log.open("ab") as errors, (printed or log).open("ab") as output:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env={**env, mark: "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
        try:
            watch(process.pid)
            yield process
        finally:
            _stop(process, mark)


@contextmanager
def _watchdog(mark: str) -> Iterator[Callable[[int], object]]:
    """Starts a shell that kills the child's tree if this process dies. Yields a function that names the child."""
    if sys.platform == "win32":
        yield lambda pid: None
        return
    command = ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "checks-watchdog", sys.executable, "-P", __file__, mark]
    nowhere = subprocess.DEVNULL
    shell = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True)
    with shell:
        pipe = cast(IO[bytes], shell.stdin).fileno()
        try:
            yield lambda pid: os.write(pipe, b"%d\n" % pid)
        finally:
            shell.kill()


def _stop(process: subprocess.Popen[bytes], mark: str) -> None:
    descendants = []
    try:
        if process.poll() is None:
            descendants = _descendants(process.pid)
            signal_group(process.pid, "SIGINT")
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
    finally:  # a second Ctrl-C cuts the wait short, not the clean-up
        signal_group(process.pid, "SIGKILL")
        process.kill()
        process.wait()
        _kill_remaining(descendants, mark)


def _descendants(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def _kill_remaining(descendants: list[psutil.Process], mark: str) -> None:
    _kill(descendants)
    while _kill(_marked(mark)):
        pass


def signal_group(leader: int, name: str) -> None:
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.Signals[name])


def _marked(mark: str) -> list[psutil.Process]:
    return [process for process in psutil.process_iter(["environ"]) if mark in (process.info["environ"] or ())]


def _kill(processes: list[psutil.Process]) -> bool:
    """Whether any was killed. A dead process has no environment, so sweeping by mark comes to an end."""
    killed = False
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
            killed = process.status() != psutil.STATUS_DISK_SLEEP
    return killed


def _kill_orphans(mark: str, child: str | None = None) -> None:
    """`child` is None if `checks` was killed before it could name the child, which then has only its mark."""
    descendants = []
    if child:
        descendants = _descendants(int(child))
        signal_group(int(child), "SIGKILL")
    _kill_remaining(descendants, mark)


if __name__ == "__main__":
    _kill_orphans(*sys.argv[1:])
