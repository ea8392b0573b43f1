"""Has the operating system keep a command, and its child processes, from writing outside one folder."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# The strongest comes first. Ubuntu and Docker restrict user namespaces, and older kernels have no Landlock.
MECHANISMS = {"linux": ("mounts,landlock", "mounts", "landlock"), "darwin": ("sandbox-exec",)}.get(sys.platform, ())

_LAUNCHER = Path(__file__).with_name("sandbox_launcher.py")
_SHARED_MEMORY = Path("/dev/shm").resolve()  # multiprocessing keeps its semaphores here
_MACOS_PROFILE = """
(version 1)
(allow default)
(deny file-write*)
(allow file-write* (subpath (param "WRITABLE")) (regex #"^/dev/(null|zero|u?random|ptmx|tty.*|fd/.*)$"))
"""
_PROBE = 'echo > "$0/probe" && rm "$0/probe" && ! (echo > "$0/../probe")'


@dataclass(frozen=True)
class Sandbox:
    mechanism: str
    writable: Path
    shared_memory: Path | None

    @classmethod
    def find(cls, writable: Path, protected: Sequence[Path]) -> "Sandbox | None":
        """Returns the first sandbox that is seen to allow a write inside `writable` and to refuse one beside it.

        The parent of `writable` must be a temporary folder too. Shared memory is not opened up if one of the
        `protected` folders lies in it.
        """
        holds_files = any(path.resolve().is_relative_to(_SHARED_MEMORY) for path in (writable, *protected))
        shared_memory = _SHARED_MEMORY if _SHARED_MEMORY.is_dir() and not holds_files else None
        for mechanism in MECHANISMS:
            sandbox = cls(mechanism, writable, shared_memory)
            if sandbox._works():
                return sandbox
        return None

    def wrap(self, command: Sequence[str]) -> list[str]:
        """Returns the command line that runs `command`, whose program is an absolute path, in this sandbox."""
        if self.mechanism == "sandbox-exec":
            return ["/usr/bin/sandbox-exec", "-D", f"WRITABLE={self.writable}", "-p", _MACOS_PROFILE, *command]
        launcher = [sys.executable, "-I", "-S", str(_LAUNCHER)]
        return [*launcher, self.mechanism, str(self.writable), str(self.shared_memory or ""), *command]

    def _works(self) -> bool:
        command = self.wrap(["/bin/sh", "-c", _PROBE, str(self.writable)])
        try:
            return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
        except FileNotFoundError:
            return False
