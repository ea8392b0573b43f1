"""The command that says why a CI job failed."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument

from checks.cli.options import Format, Language, Output
from checks.core.errors import CannotCheck


def explain(
    log: Annotated[Path, Argument(metavar="LOG", help="The job's raw log, from any CI system; - for standard input.")],
    form: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Say why a CI job failed. Exit 0: the log was read. 2: it could not be."""
    from checks.cli.delivery import Delivery
    from checks.core.files import STDIN
    from checks.explain.explain_log import explain_log
    from checks.explain.explanation import EMPTY_LOG
    from checks.explain.render import render

    delivery = Delivery.prepare(form, output, lang, log)
    say, name = delivery.settings.say, "on standard input" if log == STDIN else log
    try:
        with nullcontext(sys.stdin.buffer) if log == STDIN else log.open("rb") as stream:
            explanation = explain_log(stream, say)
    except OSError as error:
        raise CannotCheck(f"Cannot read the log {name}: {error.strerror}.", "Name one job's log file.") from None
    if explanation.kind == EMPTY_LOG:
        raise CannotCheck(f"The log {name} is empty.", "Check that the download worked, and that the job started.")
    content = render(explanation, log.as_posix(), delivery.form, delivery.settings.templates)
    delivery.send(content, say("explain.wrote", path=output))
