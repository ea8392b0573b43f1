"""`checks explain`, the command that says why a CI job failed."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from checks.cli.options import Format, Language, Output
from checks.core.errors import CannotCheck

# The other imports are inside the functions, because every command of `checks` imports this module as it starts.
if TYPE_CHECKING:
    from checks.core.messages import MessageCatalog
    from checks.explain.explanation import Explanation


def explain(
    log: Annotated[
        Path,
        Argument(
            metavar="LOG",
            help="The job's raw log, from any CI system, or a JUnit XML file. Use - to read standard input.",
        ),
    ],
    passing: Annotated[
        Path | None,
        Option(metavar="LOG", help="The log of a run of the same job that passed. Its lines cannot be the cause."),
    ] = None,
    output_format: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Say why a CI job failed. The exit code is 0 if the log could be read, and 2 if not."""
    from checks.cli.delivery import Delivery
    from checks.explain.render import render_explanation

    delivery = Delivery.prepare(output_format, output, lang, log, passing)
    say = delivery.settings.say
    explanation = _explain_file(log, passing, say)
    content = render_explanation(explanation, log.as_posix(), delivery.form, delivery.settings.templates)
    delivery.send(content, say("explain.wrote", path=output))


def _explain_file(log: Path, passing: Path | None, say: "MessageCatalog") -> "Explanation":
    from checks.core.files import STDIN
    from checks.explain.explain_log import explain_log
    from checks.explain.explanation import EMPTY_LOG

    name = "on standard input" if log == STDIN else log
    try:
        with ExitStack() as files:
            stream = sys.stdin.buffer if log == STDIN else files.enter_context(log.open("rb"))
            explanation = explain_log(stream, say, files.enter_context(passing.open("rb")) if passing else None)
    except OSError as error:
        raise CannotCheck(
            f"Cannot read the log {error.filename or name}: {error.strerror}.", "Pass the path of one job's log file."
        ) from None
    if explanation.kind == EMPTY_LOG:
        raise CannotCheck(f"The log {name} is empty.", "Check that the download worked, and that the job started.")
    return explanation
