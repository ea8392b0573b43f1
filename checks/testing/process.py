"""A process tree that cannot outlive its `with` block."""

import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_GRACE_SECONDS = 2  # for fixtures to tear down and for coverage to be saved


@contextmanager
def contained(
    command: Sequence[str], folder: Path, env: Mapping[str, str], log: Path, printed: Path | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Its output goes to `log`, or its standard output to `printed`."""
    # A daemon leaves both the process group and its parent, but it keeps its environment.
    mark = f"CHECKS_RUN_{uuid.uuid4().hex.upper()}"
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
        yield process
    finally:
        descendants = []
        try:
            if process.poll() is None:
                with suppress(psutil.Error):
                    descendants = psutil.Process(process.pid).children(recursive=True)
                signal_group(process, "SIGINT")
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_SECONDS)
        finally:  # a second Ctrl-C cuts the wait short, not the clean-up
            signal_group(process, "SIGKILL")
            process.kill()
            process.wait()
            _kill(descendants)
            while _kill(_marked(mark)):
                pass


def signal_group(process: subprocess.Popen[bytes], name: str) -> None:
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.Signals[name])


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
