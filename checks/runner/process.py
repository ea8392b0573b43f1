"""Starts a command so that neither it nor any process that it starts can outlive `checks`.

Three things find the processes to kill: the command's process group, its descendants, and a *marker*, which is an
environment variable with a unique name. A daemon leaves both its group and its parent, but it keeps its environment.

`checks` cannot clean up if it is killed with SIGKILL. So it also starts a *watchdog*, a shell that waits for `checks`
to die and then runs this file as a script: `process.py MARKER [PID]`.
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

GRACE_SECONDS = 2  # for fixtures to be torn down and for coverage data to be saved
# The first `read` gets the command's PID. The second returns when the pipe closes, which means that `checks` has died.
_WATCHDOG_SCRIPT = 'read -r pid; read -r unused; exec "$@" $pid'


class MarkedProcess(subprocess.Popen[bytes]):
    marker: str

    def helpers(self) -> list[psutil.Process]:
        """Return the living processes that this one started, directly or not, including daemons."""
        found = {*_descendants(self.pid), *_processes_with_marker(self.marker)}
        return [process for process in found if process.pid != self.pid]

    def kill_helpers(self) -> None:
        _kill_remaining(_descendants(self.pid), self.marker, spared_pid=self.pid)


@contextmanager
def process_tree(
    command: Sequence[str],
    folder: Path,
    env: Mapping[str, str],
    log: Path,
    stdout_file: Path | None = None,
    pass_fds: Sequence[int] = (),
) -> Iterator[MarkedProcess]:
    """Start `command` in `folder`, and at the end of the `with` block kill it and every process that it started.

    Standard error is appended to `log`. So is standard output, unless there is a `stdout_file`.
    """
    marker = f"CHECKS_RUN_{uuid.uuid4().hex.upper()}"
    with _watchdog(marker) as send_pid_to_watchdog:
        with log.open("ab") as stderr, (stdout_file or log).open("ab") as stdout:
            process = MarkedProcess(
                command,
                cwd=folder,
                env={**env, marker: "1"},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                pass_fds=pass_fds,
            )
        process.marker = marker
        try:
            send_pid_to_watchdog(process.pid)
            yield process
        finally:
            _stop_tree(process, marker)


def signal_group(leader_pid: int, signal_name: str) -> None:
    """Send a signal to a process group, if it still exists. The signal is given by name, since Windows lacks most."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader_pid, signal.Signals[signal_name])


@contextmanager
def _watchdog(marker: str) -> Iterator[Callable[[int], object]]:
    """Keep a watchdog running during the `with` block. Yield the function that tells it the command's PID."""
    if sys.platform == "win32":
        yield lambda pid: None
        return
    cleanup_command = [sys.executable, "-P", __file__, marker]
    shell = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "checks-watchdog", *cleanup_command],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    with shell:
        pipe = cast(IO[bytes], shell.stdin).fileno()
        try:
            yield lambda pid: os.write(pipe, b"%d\n" % pid)
        finally:
            shell.kill()


def _stop_tree(process: subprocess.Popen[bytes], marker: str) -> None:
    """Interrupt the command as Ctrl-C would, give it a moment to exit, and then kill everything that is left."""
    descendants = []
    try:
        if process.poll() is None:
            descendants = _descendants(process.pid)  # they can no longer be found once their parent has exited
            signal_group(process.pid, "SIGINT")
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
    finally:  # a second Ctrl-C from the user shortens the wait, but must not skip the clean-up
        signal_group(process.pid, "SIGKILL")
        process.kill()
        process.wait()
        _kill_remaining(descendants, marker)


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def _kill_remaining(descendants: list[psutil.Process], marker: str, spared_pid: int | None = None) -> None:
    _kill_all(descendants)
    # A process may start another before it dies, so the search repeats. It ends because the dead have no environment.
    while _kill_all([process for process in _processes_with_marker(marker) if process.pid != spared_pid]):
        pass


def _processes_with_marker(marker: str) -> list[psutil.Process]:
    marked = []
    for process in psutil.process_iter(["environ"]):
        environment = process.info["environ"]  # None if the process belongs to another user
        if environment and marker in environment:
            marked.append(process)
    return marked


def _kill_all(processes: list[psutil.Process]) -> bool:
    """Kill the processes, and return whether it is worth looking for more."""
    made_progress = False
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
            # A process in uninterruptible sleep may never die, and waiting for it would hang `checks`.
            made_progress = process.status() != psutil.STATUS_DISK_SLEEP
    return made_progress


def _kill_orphans(marker: str, pid: str | None = None) -> None:
    """Do the watchdog's clean-up. `pid` is None if `checks` died before it could send it, which leaves the marker."""
    descendants = []
    if pid:
        descendants = _descendants(int(pid))
        signal_group(int(pid), "SIGKILL")
    _kill_remaining(descendants, marker)


if __name__ == "__main__":
    _kill_orphans(*sys.argv[1:])
