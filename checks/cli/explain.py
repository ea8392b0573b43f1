"""`checks explain`, the command that says why a CI job failed."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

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
    output_format: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Say why a CI job failed. The exit code is 0 if the log could be read, and 2 if not."""
    from checks.cli.delivery import Delivery
    from checks.explain.render import render_explanation

    delivery = Delivery.prepare(output_format, output, lang, log)
    say = delivery.settings.say
    explanation = _explain_file(log, say)
    content = render_explanation(explanation, log.as_posix(), delivery.form, delivery.settings.templates)
    delivery.send(content, say("explain.wrote", path=output))


def _explain_file(log: Path, say: "MessageCatalog") -> "Explanation":
    from checks.core.files import STDIN
    from checks.explain.explain_log import explain_log
    from checks.explain.explanation import EMPTY_LOG

    name = "on standard input" if log == STDIN else log
    try:
        if log == STDIN:
            explanation = explain_log(sys.stdin.buffer, say)
        else:
            with log.open("rb") as stream:
                explanation = explain_log(stream, say)
    except OSError as error:
        raise CannotCheck(
            f"Cannot read the log {name}: {error.strerror}.", "Pass the path of one job's log file."
        ) from None
    if explanation.kind == EMPTY_LOG:
        raise CannotCheck(f"The log {name} is empty.", "Check that the download worked, and that the job started.")
    return explanation
