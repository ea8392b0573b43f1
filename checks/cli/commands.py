"""The commands that check a change on this machine."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from checks.cli import bot as github
from checks.cli.explain import explain
from checks.cli.options import All, AtRisk, Base, BodyFile, Format, Language, Output, Pr, Python, Repo, Suites, Target
from checks.core.change import PullRequest
from checks.core.errors import CannotCheck, suggest_choice
from checks.core.options import RunOptions
from checks.steps import STEP_NAMES


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"checks {version('paddock')}")
        raise Exit


def root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Verify a pull request, with evidence. Exit 0: passed. 1: something blocks. 2: could not check."""


def run(
    base: Base = None,
    title: Annotated[str | None, Option(metavar="TEXT", help="The title. Default: from the branch's commits.")] = None,
    body_file: BodyFile = None,
    target: Target = None,
    everything: All = False,
    suites: Suites = None,
    at_risk: AtRisk = None,
    skip: Annotated[
        list[str] | None,
        Option(metavar="STEP...", help=f"Skip these steps: {', '.join(STEP_NAMES)}."),
    ] = None,
    python: Python = None,
    device: Annotated[
        str | None, Option(metavar="LABEL", help="Run on this hardware or stop: cpu, or the suites' own label.")
    ] = None,
    for_post: Annotated[
        bool, Option("--for-post", help="Keep every line's coverage, and leave the threshold to `checks post`.")
    ] = False,
    form: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Lint and analyse the change, run the tests, and see whether they notice it."""
    from checks import pipeline
    from checks.cli.delivery import Delivery
    from checks.context import read_run_context

    for step in skip or ():
        if step not in STEP_NAMES:
            raise CannotCheck(f"There is no step `{step}` to skip.", suggest_choice(step, STEP_NAMES))
    delivery = Delivery.prepare(form, output, lang, body_file)
    _reject_all_with_suite(everything, suites)
    options = RunOptions(
        skip or (), everything, suites or (), at_risk, python, device.lower() if device else None, for_post
    )
    context = read_run_context(
        delivery.settings, base, _pull_request(title, body_file, target), delivery.files, options
    )
    delivery.finish(pipeline.run_locally(context), keep=True)


def lint(
    title: Annotated[str | None, Option(metavar="TEXT", help="The title.")] = None,
    body_file: BodyFile = None,
    target: Target = None,
    base: Base = None,
    number: Pr = None,
    repository: Repo = None,
    form: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Check a title, and a description if one is given."""
    from checks.cli.delivery import Delivery
    from checks.steps.lint.step import lint_only

    delivery = Delivery.prepare(form, output, lang, body_file)
    if (title is None) == (number is None) or (number and body_file):
        raise CannotCheck("There is no one title to check.", "Give --title TEXT and any --body-file, or --pr NUMBER.")
    pr = github.live_text(number, repository) if number else _pull_request(title, body_file, target)
    pr = replace(pr, target=target or pr.target)
    delivery.finish(lint_only(delivery.settings, pr, base, delivery.files))


def plan(
    base: Base = None,
    target: Target = None,
    everything: All = False,
    suites: Suites = None,
    at_risk: AtRisk = None,
    matrix: Annotated[bool, Option("--matrix", help="Print a job matrix for GitHub Actions instead.")] = False,
    form: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Say which tests would run, and why."""
    from checks.cli.delivery import Delivery
    from checks.context import read_run_context
    from checks.steps.tests.step import plan_only

    delivery = Delivery.prepare(form, output, lang)
    _reject_all_with_suite(everything, suites)
    options = RunOptions(all_suites=everything, suite_names=suites or (), at_risk=at_risk)
    report = plan_only(read_run_context(delivery.settings, base, PullRequest(target=target), delivery.files, options))
    if not matrix:
        delivery.finish(report)
    from checks.cli.matrix import job_matrix

    print(json.dumps(job_matrix(report, delivery.settings.policy)))


def coverage(
    reports: Annotated[
        list[str],
        Argument(
            metavar="[FLAG=]REPORT...",
            help="coverage.py data or JSON, LCOV, Go, Cobertura, JaCoCo or Clover; - for standard input.",
        ),
    ],
    base: Base = None,
    target: Target = None,
    python: Python = None,
    form: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Report patch coverage from other tools' coverage reports, without running tests."""
    from checks.cli.delivery import Delivery
    from checks.context import read_run_context
    from checks.steps.coverage.external_reports import ReportFile
    from checks.steps.coverage.step import coverage_only

    report_files = [ReportFile.from_argument(argument) for argument in reports]
    delivery = Delivery.prepare(form, output, lang, *(report.path for report in report_files))
    context = read_run_context(
        delivery.settings, base, PullRequest(target=target), delivery.files, RunOptions(python=python)
    )
    delivery.finish(coverage_only(context, report_files))


def show(
    report: Annotated[
        Path | None, Argument(help="A saved JSON report. Default: that of the last `checks run`.")
    ] = None,
    form: Format = None,
    output: Output = None,
) -> None:
    """Print a report again, in any format, without running anything."""
    from checks.cli.delivery import Delivery
    from checks.git.saved_report import last_report_path, read_saved_report

    saved = read_saved_report(report or last_report_path(Path.cwd()))
    Delivery.prepare(form, output, saved.lang, report).finish(saved)


def init(
    preset: Annotated[
        str | None, Option(metavar="NAME", help="fastdeploy or conventional. Default: by the history.")
    ] = None,
    source: Annotated[
        str | None,
        Option("--from", metavar="CLONE|URL@COMMIT", help="Also write workflows, which take Paddock from here."),
    ] = None,
    install: Annotated[
        str | None, Option(metavar="COMMAND", help="Installs the project into .venv in CI. Default: by its files.")
    ] = None,
    lang: Language = None,
) -> None:
    """Write a policy, a pull-request template and workflows for this repository."""
    from checks.config.settings import read_settings
    from checks.init.setup import initialise

    if install and not source:
        raise CannotCheck("--install is for the workflows, which only --from writes.", "Give --from as well.")
    for line in initialise(read_settings(Path.cwd(), lang), preset, source, install):
        print(line)


def application(wanted: str | None) -> Typer:
    """Typer takes its time over each option, so it is given only the `wanted` command, if that is one."""
    app = Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(root)
    commands = (run, lint, plan, coverage, show, explain, init, github.post, github.status, github.serve)
    for command in [each for each in commands if each.__name__ == wanted] or commands:
        # The list of commands would otherwise cut each sentence off at the end of its line.
        app.command(short_help=(command.__doc__ or "").partition(".")[0] + ".")(command)
    return app


def _pull_request(title: str | None, body_file: Path | None, target: str | None) -> PullRequest:
    from checks.core.files import read_text

    return PullRequest(title, read_text(body_file, "the description") if body_file else None, target)


def _reject_all_with_suite(everything: bool, suites: list[str] | None) -> None:
    if everything and suites:
        raise CannotCheck("--all and --suite were both given.", "Give one of them.")
