"""Questions standalone/inspect_project.py, which alone sees the project's Python and its coverage.py."""

import json
import subprocess
import tempfile
import threading
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import IO, Any, cast

from checks.core.errors import CannotCheck
from checks.python.interpreter import STANDALONE, Interpreter

_SECONDS = 900
_MARK = b"@@answer "


class Inspector:
    """One process answers all questions, since starting it takes longer than most of them."""

    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self._stack = ExitStack()

    def ask(self, question: str, **facts: object) -> Any:
        process = self._process
        asking, answers = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
        (limit := threading.Timer(_SECONDS, process.kill)).start()
        try:
            with suppress(OSError):  # it has ended, and says why below
                asking.write(json.dumps([question, facts]).encode() + b"\n")
                asking.flush()
            for line in answers:
                if line.startswith(_MARK):  # start-up files and plugins may print too
                    return json.JSONDecoder().raw_decode(line.removeprefix(_MARK).decode())[0]
        finally:
            limit.cancel()
        self._errors.seek(0)
        said = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2] or "it gave no answer"
        raise CannotCheck(
            f"{self.interpreter.path} could not read this project's coverage settings: {said}",
            "It must be Python 3.8 or later, and `python -m coverage debug config` must work on it.",
        )

    def close(self) -> None:
        with suppress(OSError):  # a question that it never read
            self._stack.close()

    @cached_property
    def _errors(self) -> IO[bytes]:
        return self._stack.enter_context(tempfile.TemporaryFile())

    @cached_property
    def _process(self) -> subprocess.Popen[bytes]:
        python = self.interpreter.path
        try:
            process = subprocess.Popen(
                [python, STANDALONE / "inspect_project.py"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                cwd=self.interpreter.project.folder,
                env=self.interpreter.environment(),
            )
        except OSError as error:
            raise CannotCheck(f"Cannot run {python}: {error}.", "Name a working Python with --python.") from None
        self._stack.callback(self._stack.enter_context(process).kill)
        return process
