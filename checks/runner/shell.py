"""Runs a shell command from the policy, so that neither it nor anything that it starts outlives its time limit."""

import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from checks.runner.process import process_tree
from checks.runner.sandbox import Sandbox


@dataclass(frozen=True)
class ShellResult:
    exit_code: int | None
    """None if the command was killed at its time limit. A negative code is the signal that ended it."""
    seconds: float
    log: Path
    """What the command printed. Standard output is there too, unless it was given a file of its own."""


def run_shell(
    script: str,
    folder: Path,
    env: Mapping[str, str],
    timeout: float,
    log: Path,
    stdout_file: Path | None = None,
    sandbox: Sandbox | None = None,
) -> ShellResult:
    """A script of several lines stops at the first line that fails, as a step of GitHub Actions does."""
    command = ["cmd", "/c", script] if sys.platform == "win32" else ["/bin/sh", "-ec", script]
    for file in filter(None, [log, stdout_file]):
        file.write_bytes(b"")
    started = time.monotonic()
    with process_tree(sandbox.wrap(command) if sandbox else command, folder, env, log, stdout_file) as process:
        try:
            exit_code: int | None = process.wait(timeout)
        except subprocess.TimeoutExpired:
            exit_code = None
        return ShellResult(exit_code, time.monotonic() - started, log)
