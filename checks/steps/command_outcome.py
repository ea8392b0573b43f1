"""Puts into words why a shell command from the policy failed. The build, commands and measure steps all do that."""

import signal
from dataclasses import dataclass

from checks.core.errors import CannotCheck
from checks.core.messages import MessageCatalog
from checks.explain.explain_log import explain_log
from checks.explain.explanation import EMPTY_LOG, NO_FAILURE
from checks.runner.shell import ShellResult

_MAX_SAVED_LOG_BYTES = 1024**2


@dataclass(frozen=True)
class Failure:
    cause: str
    """A phrase such as "it exited with 1: A test failed"."""
    excerpt: str | None
    """The lines of the command's output around the cause, with secrets masked."""


def describe_failure(result: ShellResult, timeout: float, say: MessageCatalog) -> Failure:
    if result.exit_code is None:
        ending = say("shell.timeout", seconds=f"{timeout:g}")
    elif result.exit_code < 0:
        ending = say("shell.signal", signal=signal.strsignal(-result.exit_code))
    else:
        ending = say("shell.exit", code=result.exit_code)
    try:
        with result.log.open("rb") as log:
            explanation = explain_log(log, say)
    except CannotCheck:  # the command printed an archive
        return Failure(ending, None)
    if result.exit_code is None or explanation.kind in (EMPTY_LOG, NO_FAILURE):
        return Failure(ending, explanation.excerpt.text or None)
    return Failure(say("shell.cause", ending=ending, cause=explanation.cause), explanation.excerpt.text)


def log_text(result: ShellResult) -> str:
    """Return the end of the command's output, to be saved in the cache."""
    with result.log.open("rb") as log:
        log.seek(max(0, result.log.stat().st_size - _MAX_SAVED_LOG_BYTES))
        return log.read().decode(errors="replace")
