"""Starts a server on a free port, and stops it afterwards."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def run_server(command: list[object]) -> Iterator[str]:
    """Adds --port to the command, runs it, and yields the server's URL once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    argv = [*map(str, command), "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(argv, stdout=log, stderr=log, process_group=0) as server:
        try:
            while not is_healthy(url):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{shlex.join(argv)} failed:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)


def is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False
