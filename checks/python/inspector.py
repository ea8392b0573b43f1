"""The client of standalone/inspect_project.py, which runs in the project's interpreter and uses its coverage.py.

Each question is one line of JSON on the script's standard input, and each answer is a line of its output that
starts with `@@answer`.
"""

import json
import subprocess
import tempfile
import threading
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import IO, Any, cast

from checks.core.errors import CannotCheck
from checks.python.interpreter import STANDALONE, Interpreter

_TIMEOUT_SECONDS = 900
_ANSWER_PREFIX = b"@@answer "  # start-up files and coverage.py's plugins may print other lines


class Inspector:
    """One process answers all the questions of a run, because starting it takes longer than answering most of them."""

    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self._cleanup = ExitStack()

    def ask(self, question: str, **arguments: object) -> Any:
        """Call the script's function named `question`, and return its result."""
        process = self._process
        stdin = cast(IO[bytes], process.stdin)
        stdout = cast(IO[bytes], process.stdout)
        timeout = threading.Timer(_TIMEOUT_SECONDS, process.kill)
        timeout.start()
        try:
            with suppress(OSError):  # the process has ended, and the error below says why
                stdin.write(json.dumps([question, arguments]).encode() + b"\n")
                stdin.flush()
            for line in stdout:
                if line.startswith(_ANSWER_PREFIX):
                    answer, _ = json.JSONDecoder().raw_decode(line.removeprefix(_ANSWER_PREFIX).decode())
                    return answer
        finally:
            timeout.cancel()
        raise CannotCheck(
            f"{self.interpreter.path} could not read this project's coverage settings or data: "
            f"{self._last_error_line()}",
            "It must be Python 3.8 or later, and `python -m coverage debug config` must work on it.",
        )

    def close(self) -> None:
        with suppress(OSError):  # closing its input fails if the process ended with a question unread
            self._cleanup.close()

    def _last_error_line(self) -> str:
        self._stderr.seek(0)
        errors = self._stderr.read().decode(errors="replace").strip()
        return errors.rpartition("\n")[2] or "it gave no answer"

    @cached_property
    def _stderr(self) -> IO[bytes]:
        return self._cleanup.enter_context(tempfile.TemporaryFile())

    @cached_property
    def _process(self) -> subprocess.Popen[bytes]:
        python = self.interpreter.path
        try:
            process = subprocess.Popen(
                [python, STANDALONE / "inspect_project.py"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                cwd=self.interpreter.project.folder,
                env=self.interpreter.environment(),
            )
        except OSError as error:
            raise CannotCheck(f"Cannot run {python}: {error}.", "Name a working Python with --python.") from None
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)  # this runs first, or else `Popen.__exit__` would wait for ever
        return process
