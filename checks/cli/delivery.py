"""Where a command's report goes, and the exit status that goes with it."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import typer

from checks.config.settings import read_settings
from checks.core.errors import CannotCheck
from checks.core.files import STDIN
from checks.core.formats import SUFFIXES, Format
from checks.core.messages import Lang
from checks.core.report import Report
from checks.git.saved_report import LAST_REPORT, last_run_cache
from checks.report import RENDERERS, text
from checks.settings import Settings

EXIT = {"pass": 0, "fail": 1, "incomplete": 2}
_COLOUR = re.compile("\x1b\\[[0-9;]*m")


@dataclass(frozen=True)
class Delivery:
    settings: Settings
    form: Format
    output: Path | None
    files: list[Path]  # all that the command reads or writes

    @classmethod
    def prepare(cls, form: Format | None, output: Path | None, lang: Lang | None, *inputs: Path | None) -> "Delivery":
        """Refuses an output that cannot be written now, and not after the tests have run."""
        output = None if output == STDIN else output
        files = list(filter(None, inputs))
        if output:
            if output.is_dir():
                raise CannotCheck(f"--output {output} is a folder.", "Name a file.")
            if output.resolve() in map(Path.resolve, files):
                raise CannotCheck(f"--output {output} is also an input, and would be lost.", "Name another file.")
            try:
                output.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise _unwritable(output, error) from None
            files.append(output)
        form = form or SUFFIXES.get(output.suffix.lower() if output else "", "text")
        return cls(read_settings(Path.cwd(), lang), form, output, files)

    def finish(self, report: Report, keep: bool = False) -> NoReturn:
        self.deliver(report, keep)
        raise typer.Exit(EXIT[report.verdict])

    def deliver(self, report: Report, keep: bool = False, annotate: bool = True) -> None:
        """`keep` saves the report for `checks show`, and its description as a file."""
        settings, description = self.settings, None
        if keep and settings.repository:
            cache = last_run_cache(settings.repository)
            cache.write(LAST_REPORT, report.model_dump_json())
            if report.suggested_body and (saved := cache.write("description.md", report.suggested_body)):
                description = saved.relative_to(settings.start) if saved.is_relative_to(settings.start) else saved
        if self.form == "text":
            content = text.render(report, settings.templates, description)
        else:
            content = RENDERERS[self.form](report, settings.templates)
        verdict = settings.say(f"verdict.{report.verdict}")
        self.send(content, settings.say("progress.wrote", verdict=verdict, path=self.output))
        if os.environ.get("GITHUB_ACTIONS") == "true":
            self._tell_actions(report, annotate and report.lines is None)

    def _tell_actions(self, report: Report, annotate: bool) -> None:
        from checks.report import actions

        if annotate:
            print(actions.annotations(report, self.settings.templates), end="", file=sys.stderr)
        if path := os.environ.get("GITHUB_STEP_SUMMARY"):
            with suppress(OSError), Path(path).open("a", encoding="utf-8") as file:  # it is only a copy
                file.write(actions.summary(report, self.settings.templates, file.tell()))

    def send(self, content: str, receipt: str) -> None:
        """`receipt` goes to standard error when the content goes to a file."""
        if self.form == "text":
            wanted = "NO_COLOR" not in os.environ and (sys.stdout.isatty() or "FORCE_COLOR" in os.environ)
            content = content if wanted and not self.output else _COLOUR.sub("", content)
        if self.output:
            try:
                self.output.write_text(content, encoding="utf-8", newline="\n")
            except OSError as error:
                raise _unwritable(self.output, error) from None
            print(receipt, file=sys.stderr)
        else:
            typer.echo(content, nl=False, color=True)


def _unwritable(path: Path, error: OSError) -> CannotCheck:
    return CannotCheck(f"Cannot write {path}: {error.strerror}.", "Name another file with --output.")
