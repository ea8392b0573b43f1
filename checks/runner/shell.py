"""Runs a shell command from the policy, so that neither it nor anything that it starts outlives its time limit."""

import shutil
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
    """A script stops at the first line that fails, and a pipeline fails if any of its parts does."""
    command = [*_shell(), script]
    for file in filter(None, [log, stdout_file]):
        file.write_bytes(b"")
    started = time.monotonic()
    with process_tree(sandbox.wrap(command) if sandbox else command, folder, env, log, stdout_file) as process:
        try:
            exit_code: int | None = process.wait(timeout)
        except subprocess.TimeoutExpired:
            exit_code = None
        return ShellResult(exit_code, time.monotonic() - started, log)


def _shell() -> list[str]:
    """Prefer bash, with the options of `shell: bash` in GitHub Actions. To sh, `mypy | tee log` always succeeds."""
    if sys.platform == "win32":
        return ["cmd", "/c"]
    bash = shutil.which("bash")
    return [bash, "--noprofile", "--norc", "-e", "-o", "pipefail", "-c"] if bash else ["/bin/sh", "-ec"]
