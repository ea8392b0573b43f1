"""Writes a command's report to the terminal or to a file, and gives the exit status that matches its verdict."""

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
from checks.core.formats import FORMAT_BY_SUFFIX, Format
from checks.core.messages import Lang
from checks.core.report import Report
from checks.git.saved_report import LAST_REPORT, last_run_cache
from checks.report import RENDERERS, text
from checks.settings import Settings

EXIT = {"pass": 0, "fail": 1, "incomplete": 2}
_COLOUR_CODE = re.compile("\x1b\\[[0-9;]*m")


@dataclass(frozen=True)
class Delivery:
    """Where one command's report goes, and in which format."""

    settings: Settings
    form: Format
    output: Path | None
    """The file to write, or None for standard output."""
    files: list[Path]
    """The command's input and output files, which do not count as part of the change."""

    @classmethod
    def prepare(cls, form: Format | None, output: Path | None, lang: Lang | None, *inputs: Path | None) -> "Delivery":
        """Load the settings and check `--output`, so that a bad one is refused now and not after the tests have run."""
        files = [path for path in inputs if path]
        if output == STDIN:
            output = None
        if output:
            _prepare_output_file(output, files)
            files.append(output)
            form = form or FORMAT_BY_SUFFIX.get(output.suffix.lower())
        return cls(read_settings(Path.cwd(), lang), form or "text", output, files)

    def finish(self, report: Report, keep: bool = False) -> NoReturn:
        """Deliver the report, and exit with the status of its verdict."""
        self.deliver(report, keep)
        raise typer.Exit(EXIT[report.verdict])

    def deliver(self, report: Report, keep: bool = False, annotate: bool = True) -> None:
        """Render and write the report.

        `keep` also saves it for `checks show`. `annotate` allows annotations when the command runs in GitHub Actions.
        """
        settings = self.settings
        description_file = self._save_last_run(report) if keep else None
        if self.form == "text":
            content = text.render(report, settings.templates, description_file)
        else:
            content = RENDERERS[self.form](report, settings.templates)
        verdict = settings.say(f"verdict.{report.verdict}")
        self.send(content, settings.say("progress.wrote", verdict=verdict, path=self.output))
        if os.environ.get("GITHUB_ACTIONS") == "true":
            # A report with `lines` is passed on to the bot, which publishes the annotations itself.
            self._publish_in_github_actions(report, annotate and report.lines is None)

    def send(self, content: str, confirmation: str) -> None:
        """Write rendered content. If it goes to a file, `confirmation` is printed on standard error."""
        if self.form == "text" and not self._uses_colour():
            content = _COLOUR_CODE.sub("", content)
        if self.output is None:
            typer.echo(content, nl=False, color=True)
            return
        try:
            self.output.write_text(content, encoding="utf-8", newline="\n")
        except OSError as error:
            raise _cannot_write(self.output, error) from None
        print(confirmation, file=sys.stderr)

    def _uses_colour(self) -> bool:
        if self.output or "NO_COLOR" in os.environ:
            return False
        return sys.stdout.isatty() or "FORCE_COLOR" in os.environ

    def _save_last_run(self, report: Report) -> Path | None:
        """Save the report and its suggested description in the cache. Return the description's path, to show."""
        if self.settings.repository is None:
            return None
        cache = last_run_cache(self.settings.repository)
        cache.write(LAST_REPORT, report.model_dump_json())
        if not report.suggested_body:
            return None
        description_file = cache.write("description.md", report.suggested_body)
        if description_file and description_file.is_relative_to(self.settings.start):
            return description_file.relative_to(self.settings.start)
        return description_file

    def _publish_in_github_actions(self, report: Report, annotate: bool) -> None:
        from checks.report import actions

        if annotate:
            print(actions.annotations(report, self.settings.templates), end="", file=sys.stderr)
        summary_path = os.environ.get("GITHUB_STEP_SUMMARY")
        if summary_path:
            # The summary only repeats the report, so failing to write it is not an error.
            with suppress(OSError), Path(summary_path).open("a", encoding="utf-8") as summary_file:
                summary_file.write(actions.summary(report, self.settings.templates, summary_file.tell()))


def _prepare_output_file(output: Path, inputs: list[Path]) -> None:
    if output.is_dir():
        raise CannotCheck(f"--output {output} is a folder.", "Name a file.")
    if any(output.resolve() == path.resolve() for path in inputs):
        raise CannotCheck(f"--output {output} is also an input, and would be lost.", "Name another file.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cannot_write(output, error) from None


def _cannot_write(path: Path, error: OSError) -> CannotCheck:
    return CannotCheck(f"Cannot write {path}: {error.strerror}.", "Name another file with --output.")
