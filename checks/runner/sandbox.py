"""Has the operating system keep a command, and its child processes, from writing outside one folder.

On Linux, `sandbox_launcher.py` does so with read-only mounts, with Landlock, or with both. macOS has `sandbox-exec`.
Reading is never restricted. The network and signals are restricted only in an *isolated* sandbox.
"""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# The strongest comes first. Ubuntu and Docker restrict the user namespaces that mounts need, and older kernels have
# no Landlock.
_MECHANISMS_BY_PLATFORM = {"linux": ("mounts,landlock", "mounts", "landlock"), "darwin": ("sandbox-exec",)}
MECHANISMS = _MECHANISMS_BY_PLATFORM.get(sys.platform, ())

_LINUX_LAUNCHER = Path(__file__).with_name("sandbox_launcher.py")
_SHARED_MEMORY = Path("/dev/shm").resolve()  # multiprocessing keeps its semaphores here
_MACOS_PROFILE = """
(version 1)
(allow default)
(deny file-write*)
(allow file-write* (subpath (param "WRITABLE")) (regex #"^/dev/(null|zero|u?random|ptmx|tty.*|fd/.*)$"))
"""
_MACOS_ISOLATION = "(deny network*) (deny signal (target others))"
# This shell script succeeds if it can write in the folder `$0`, but not in that folder's parent.
_SELF_TEST_SCRIPT = 'echo > "$0/probe" && rm "$0/probe" && ! (echo > "$0/../probe")'


@dataclass(frozen=True)
class Sandbox:
    mechanism: str
    """One of `MECHANISMS`."""
    writable: Path
    shared_memory: Path | None
    """The folder for POSIX shared memory, if the command may write there too."""
    is_isolated: bool = False
    """Whether the command can neither connect to, nor send a signal to, a process outside the sandbox."""

    @classmethod
    def find(cls, writable: Path, protected: Sequence[Path], is_isolated: bool = False) -> "Sandbox | None":
        """Return the first sandbox that passes a self-test on this machine, or None if none does.

        The self-test tries to write beside `writable`, so the parent of `writable` must be a temporary folder too.
        Shared memory stays read-only if `writable` or one of the `protected` folders lies in it.
        """
        holds_our_files = any(path.resolve().is_relative_to(_SHARED_MEMORY) for path in (writable, *protected))
        shared_memory = _SHARED_MEMORY if _SHARED_MEMORY.is_dir() and not holds_our_files else None
        for mechanism in MECHANISMS:
            sandbox = cls(mechanism, writable, shared_memory, is_isolated)
            if sandbox._passes_self_test():
                return sandbox
        return None

    def wrap(self, command: Sequence[str]) -> list[str]:
        """Return the command line that runs `command` in this sandbox. Its program must be an absolute path."""
        if self.mechanism == "sandbox-exec":
            profile = _MACOS_PROFILE + _MACOS_ISOLATION if self.is_isolated else _MACOS_PROFILE
            return ["/usr/bin/sandbox-exec", "-D", f"WRITABLE={self.writable}", "-p", profile, *command]
        # `-I -S` keep Python from importing the project's code, such as a `sitecustomize`, before the sandbox is up.
        launcher = [sys.executable, "-I", "-S", str(_LINUX_LAUNCHER)]
        mechanisms = f"{self.mechanism},isolated" if self.is_isolated else self.mechanism
        return [*launcher, mechanisms, str(self.writable), str(self.shared_memory or ""), *command]

    def _passes_self_test(self) -> bool:
        command = self.wrap(["/bin/sh", "-c", _SELF_TEST_SCRIPT, str(self.writable)])
        try:
            completed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        except FileNotFoundError:
            return False
        return completed.returncode == 0
