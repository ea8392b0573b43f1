"""The subcommands that work on this machine's working tree. Typer shows each function's docstring as its help."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from checks.cli import bot
from checks.cli.options import All, AtRisk, Base, BodyFile, Format, Language, Output, Pr, Python, Repo, Suites, Target
from checks.core.change import PullRequest
from checks.core.errors import CannotCheck, suggest_choice
from checks.core.options import RunOptions
from checks.core.shard import MAX_SHARDS, Shard
from checks.steps import STEP_NAMES

Skip = Annotated[list[str] | None, Option(metavar="STEP...", help=f"Skip these steps: {', '.join(STEP_NAMES)}.")]


def run(
    pytest_args: Annotated[
        list[str] | None, Argument(metavar="[-- PYTEST_ARGS...]", help="Further arguments for pytest, after `--`.")
    ] = None,
    base: Base = None,
    title: Annotated[
        str | None, Option(metavar="TEXT", help="The pull request's title. Default: from the branch's commits.")
    ] = None,
    body_file: BodyFile = None,
    target: Target = None,
    all_suites: All = False,
    suites: Suites = None,
    at_risk: AtRisk = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Divide each suite's test files into N parts, and run part I.")
    ] = None,
    store_durations: Annotated[
        bool, Option("--store-durations", help="Record each test file's time, by which shards are balanced.")
    ] = False,
    build_archive: Annotated[
        Path | None, Option(metavar="FILE", help="If `checks build` has written this file, unpack it and do not build.")
    ] = None,
    skip: Skip = None,
    python: Python = None,
    device: Annotated[
        str | None,
        Option(metavar="LABEL", help="Run on this hardware (cpu, or a label such as gpu), or stop if it is missing."),
    ] = None,
    write_tests: Annotated[
        bool,
        Option("--write-tests", help="Write the tests that the change lacks, and add them to the working tree."),
    ] = False,
    for_post: Annotated[
        bool,
        Option(
            "--for-post", help="For a CI job: write a report that `checks post` can merge with those of other jobs."
        ),
    ] = False,
    output_format: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Lint and analyse the change, run the tests, and see whether they notice it."""
    from checks import pipeline
    from checks.cli.delivery import Delivery
    from checks.context import read_run_context
    from checks.git.patches import apply_patch

    if pytest_args and sys.argv[-len(pytest_args) - 1] != "--":
        raise CannotCheck(
            f"`{pytest_args[0]}` is not an option of `checks run`.", "To pass it to pytest, put `--` before it."
        )
    _reject_unknown_steps(skip)
    if shard is not None and not Shard.parse(shard):
        raise CannotCheck(
            f"`{shard}` is not a shard.", f"Write I/N, as in `2/4`, with I from 1 to N and N up to {MAX_SHARDS}."
        )
    if store_durations and (shard or at_risk or pytest_args):
        raise CannotCheck(
            "--store-durations needs whole suites.", "Leave out --shard, --at-risk and pytest's arguments."
        )
    if write_tests and not {"tests", "compare"}.isdisjoint(skip or ()):
        raise CannotCheck("--write-tests needs the steps `tests` and `compare`.", "Take them out of --skip.")
    delivery = Delivery.prepare(output_format, output, lang, body_file)
    _reject_all_with_suite(all_suites, suites)
    options = RunOptions(
        skip=skip or (),
        all_suites=all_suites,
        suite_names=suites or (),
        at_risk=False if store_durations else at_risk,
        shard=Shard.parse(shard) if shard else None,
        store_durations=store_durations,
        build_archive=build_archive,
        python=python,
        device=device.lower() if device else None,
        pytest_args=pytest_args or (),
        write_tests=write_tests,
        for_post=for_post,
    )
    pull_request = _read_pull_request(title, body_file, target)
    context = read_run_context(delivery.settings, base, pull_request, delivery.files, options)
    report = pipeline.run_locally(context)
    if write_tests and report.suggested_tests:
        try:
            apply_patch(context.repository, report.suggested_tests.patch)
        except CannotCheck:
            delivery.deliver(report, keep=True)  # the report holds the patch
            raise
        applied = report.suggested_tests.model_copy(update={"applied": True})
        report = report.model_copy(update={"suggested_tests": applied})
    delivery.finish(report, keep=True)


def lint(
    title: Annotated[str | None, Option(metavar="TEXT", help="The pull request's title.")] = None,
    body_file: BodyFile = None,
    target: Target = None,
    base: Base = None,
    number: Pr = None,
    repository: Repo = None,
    output_format: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Check a title, and a description if one is given."""
    from checks.cli.delivery import Delivery
    from checks.steps.lint.step import lint_only

    delivery = Delivery.prepare(output_format, output, lang, body_file)
    if (title is None) == (number is None) or (number and body_file):
        raise CannotCheck(
            "`checks lint` needs exactly one source of text.",
            "Give either --title TEXT (and optionally --body-file FILE), or --pr NUMBER.",
        )
    if number:
        pull_request = bot.live_text(number, repository)
        pull_request = replace(pull_request, target=target or pull_request.target)
    else:
        pull_request = _read_pull_request(title, body_file, target)
    delivery.finish(lint_only(delivery.settings, pull_request, base, delivery.files))


def plan(
    base: Base = None,
    target: Target = None,
    all_suites: All = False,
    suites: Suites = None,
    at_risk: AtRisk = None,
    matrix: Annotated[bool, Option("--matrix", help="Print a job matrix for GitHub Actions instead.")] = False,
    builds: Annotated[
        bool, Option("--build-matrix", help="Print a matrix of the builds that those jobs share instead.")
    ] = False,
    skip: Skip = None,
    output_format: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Show which suites would run, and why."""
    from checks.cli.delivery import Delivery
    from checks.cli.matrix import build_matrix, job_matrix
    from checks.context import read_run_context
    from checks.steps.tests.step import plan_only

    delivery = Delivery.prepare(output_format, output, lang)
    _reject_all_with_suite(all_suites, suites)
    _reject_unknown_steps(skip)
    options = RunOptions(skip=skip or (), all_suites=all_suites, suite_names=suites or (), at_risk=at_risk)
    context = read_run_context(delivery.settings, base, PullRequest(target=target), delivery.files, options)
    report = plan_only(context)
    if matrix or builds:
        jobs = job_matrix(report, context)
        print(json.dumps(build_matrix(jobs) if builds else jobs))
    else:
        delivery.finish(report)


def build(
    archive: Annotated[Path, Argument(metavar="FILE", help="The archive to write.")], python: Python = None
) -> None:
    """Run the policy's build, and pack its outputs for `checks run --build-archive`."""
    from checks.cli.delivery import Delivery
    from checks.context import read_run_context
    from checks.python.interpreter import Interpreter
    from checks.steps.build.archive import pack_outputs
    from checks.steps.build.step import run_build

    settings = Delivery.prepare("text", archive, None).settings
    policy_build = settings.policy.build
    if policy_build is None or not policy_build.outputs:
        raise CannotCheck("The policy does not say what the build writes.", "Set `build.run` and `build.outputs`.")
    context = read_run_context(settings, "HEAD", PullRequest(), [archive])
    failure = run_build(context, policy_build, Interpreter.find(context.project, python)).failure
    if failure:
        print(failure.detail or "", file=sys.stderr)
        raise CannotCheck(settings.say("build-failed.message", **failure.facts), settings.say("build-failed.fix"))
    pack_outputs(context, policy_build, archive)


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
    output_format: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Report patch coverage from other tools' coverage reports, without running tests."""
    from checks.cli.delivery import Delivery
    from checks.context import read_run_context
    from checks.steps.coverage.external_reports import ReportFile
    from checks.steps.coverage.step import coverage_only

    report_files = [ReportFile.from_argument(argument) for argument in reports]
    delivery = Delivery.prepare(output_format, output, lang, *(report.path for report in report_files))
    context = read_run_context(
        delivery.settings, base, PullRequest(target=target), delivery.files, RunOptions(python=python)
    )
    delivery.finish(coverage_only(context, report_files))


def show(
    report: Annotated[
        Path | None, Argument(help="A saved JSON report. Default: that of the last `checks run`.")
    ] = None,
    output_format: Format = None,
    output: Output = None,
) -> None:
    """Print a report again, in any format, without running anything."""
    from checks.cli.delivery import Delivery
    from checks.git.saved_report import last_report_path, read_saved_report

    saved = read_saved_report(report or last_report_path(Path.cwd()))
    Delivery.prepare(output_format, output, saved.lang, report).finish(saved)


def badge(
    output: Annotated[Path, Argument(help="The SVG file to write.")],
    report: Annotated[
        Path | None, Option(metavar="FILE", help="A saved JSON report. Default: that of the last `checks run`.")
    ] = None,
) -> None:
    """Write a badge that shows the project coverage of a report."""
    from checks.cli.delivery import Delivery
    from checks.git.saved_report import last_report_path, read_saved_report
    from checks.report.badge import render_badge

    saved = read_saved_report(report or last_report_path(Path.cwd()))
    delivery = Delivery.prepare("html", output, saved.lang, report)
    delivery.send(render_badge(saved, delivery.settings.templates), delivery.settings.say("explain.wrote", path=output))


def init(
    preset: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The title rules: fastdeploy or conventional. Default: those that recent commits follow.",
        ),
    ] = None,
    source: Annotated[
        str | None,
        Option(
            "--from",
            metavar="CLONE|URL@COMMIT",
            help="Also write GitHub Actions workflows, which install Paddock from here.",
        ),
    ] = None,
    install: Annotated[
        str | None,
        Option(
            metavar="COMMAND",
            help="The command that installs the project into .venv in CI. Default: guessed from its files.",
        ),
    ] = None,
    upgrade: Annotated[
        bool, Option("--upgrade", help="Replace the workflows, and keep their install command and Python version.")
    ] = False,
    lang: Language = None,
) -> None:
    """Write a policy, a pull-request template and workflows for this repository."""
    from checks.config.settings import read_settings
    from checks.init.setup import initialise

    if (install or upgrade) and not source:
        option = "--install" if install else "--upgrade"
        raise CannotCheck(
            f"{option} affects only the workflows, which are written only with --from.", "Give --from as well."
        )
    for line in initialise(read_settings(Path.cwd(), lang), preset, source, install, upgrade):
        print(line)


def _read_pull_request(title: str | None, body_file: Path | None, target: str | None) -> PullRequest:
    from checks.core.files import read_text

    description = read_text(body_file, "the description") if body_file else None
    return PullRequest(title, description, target)


def _reject_unknown_steps(steps: list[str] | None) -> None:
    for step in steps or ():
        if step not in STEP_NAMES:
            raise CannotCheck(f"There is no step `{step}` to skip.", suggest_choice(step, STEP_NAMES))


def _reject_all_with_suite(all_suites: bool, suites: list[str] | None) -> None:
    if all_suites and suites:
        raise CannotCheck("--all and --suite were both given.", "Give only one of them.")
