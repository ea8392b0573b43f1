"""The commands that talk to GitHub: `checks post`, `checks status` and `checks serve`.

Every `checks` command loads this module. So the bot's modules, which are slow to import, are imported in the functions.
"""

import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from checks.cli.options import DryRun, Format, Language, Output, Pr, Repo
from checks.core.change import PullRequest
from checks.core.errors import CannotCheck
from checks.core.messages import Lang

if TYPE_CHECKING:
    import socket

    from checks.bot.events import MergeGroup
    from checks.bot.outcome import RefreshOutcome
    from checks.bot.repo_session import RepoSession
    from checks.core.report import Report, Verdict

_MAX_EVENT_FILE_BYTES = 32 * 1024 * 1024
_MAX_SERVER_CONNECTIONS = 512

ExitZero = Annotated[
    bool, Option("--exit-zero", help="Exit with 0 even if the verdict is not a pass, as long as it was published.")
]


def post(
    report_files: Annotated[
        list[Path] | None,
        Argument(
            metavar="[REPORT]...",
            help="Reports from `checks run --for-post`. Default: the artifacts of the tests workflow.",
        ),
    ] = None,
    number: Pr = None,
    all_pull_requests: Annotated[bool, Option("--all", help="Sweep the open pull requests, newest first.")] = False,
    repository: Repo = None,
    dry_run: DryRun = False,
    exit_zero: ExitZero = False,
    output_format: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Update a pull request's comments, status check and labels, and carry out the commands in its comments."""
    from checks.bot.github.client import log
    from checks.bot.github.errors import GitHubUnavailable
    from checks.bot.sweep import open_sweep
    from checks.cli.delivery import EXIT, Delivery

    if number and all_pull_requests:
        raise CannotCheck("--pr and --all cannot be used together.", "Pass only one of them.")
    if report_files and all_pull_requests:
        raise CannotCheck("A report belongs to one pull request, so it cannot be used with --all.", "Pass --pr NUMBER.")
    report_files = list(dict.fromkeys(report_files or []))  # a file that is named twice must not count twice
    delivery = Delivery.prepare(output_format, output, lang, *report_files)
    given_reports = [_read_given_report(path) for path in report_files]
    verdicts: list[Verdict] = []
    outcomes: list[RefreshOutcome | None] = []
    try:
        with (
            _open_session(repository, dry_run, lang) as session,
            open_sweep(session)
            if all_pull_requests
            else nullcontext(_select_pull_requests(session, number)) as numbers,
        ):
            is_only_one = isinstance(numbers, list) and len(numbers) == 1
            for selected_number in numbers:
                outcome = _try_reconcile(session, selected_number, given_reports or None, is_only_one)
                outcomes.append(outcome)
                if outcome is None or outcome.report is None:
                    continue
                verdicts.append(outcome.report.verdict)
                log.info("Pull request %s: %s", selected_number, outcome.report.verdict)
                if is_only_one:
                    # If a write failed, the job's own annotations may be the only place that shows the findings.
                    delivery.deliver(outcome.report, annotate=bool(outcome.write_errors))
    except GitHubUnavailable as error:
        # A job's pass is not a verdict, because it leaves the title, the approvals and the coverage to the bot.
        has_failed_report = any(report.verdict == "fail" for report in given_reports)
        if exit_zero or not has_failed_report:
            raise
        log.warning("%s The exit status is based only on the given reports.", error.cause)
        verdicts.append("fail")

    for outcome in outcomes:
        if outcome is None or (exit_zero and outcome.verdict_is_unpublished):
            raise Exit(EXIT["incomplete"])
    if not verdicts:  # the pull request is closed
        verdicts = [report.verdict for report in given_reports]
    raise Exit(0 if exit_zero else EXIT[_worst_verdict(verdicts)])


def status(
    number: Pr = None,
    repository: Repo = None,
    dry_run: DryRun = False,
    exit_zero: ExitZero = False,
    output_format: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Summarise a pull request's CI jobs with the cause of each failure, and post the summary as a comment."""
    from checks.bot.ci.render import STATUS_RENDERERS
    from checks.bot.reconcile import reconcile_ci_status
    from checks.cli.delivery import EXIT, Delivery

    delivery = Delivery.prepare(output_format, output, lang)
    if delivery.form not in STATUS_RENDERERS:
        raise CannotCheck(
            f"`checks status` cannot write the format `{delivery.form}`.",
            f"The choices are: {', '.join(STATUS_RENDERERS)}.",
        )
    render = STATUS_RENDERERS[delivery.form]
    say = delivery.settings.say

    verdicts = []
    with _open_session(repository, dry_run, lang) as session:
        for selected_number in _select_pull_requests(session, number):
            if not isinstance(selected_number, int):  # a merge group has no comments
                continue
            ci_status = reconcile_ci_status(session, selected_number).ci_status
            assert ci_status is not None
            verdicts.append(ci_status.verdict)
            confirmation = say("progress.wrote", verdict=say(f"verdict.{ci_status.verdict}"), path=output)
            delivery.send(render(ci_status, delivery.settings.templates), confirmation)
    raise Exit(0 if exit_zero else EXIT[_worst_verdict(verdicts)])


def serve(
    repositories: Annotated[
        list[str] | None,
        Option(
            "--repo",
            metavar="OWNER/NAME",
            help="A repository to serve. Repeat it for more. Default: all that the App is installed on.",
        ),
    ] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, metavar="NUMBER", help="The port to listen on. 0 picks a free port.")
    ] = 8080,
    settle: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long to wait for further events before an update.")
    ] = 2,
    dry_run: DryRun = False,
    lang: Language = None,
) -> None:
    """Run `checks post` on every webhook event, and sweep the open pull requests every 30 minutes."""
    from checks.bot.github.account import Account, validate_repository_name

    try:
        import uvicorn

        from checks.bot.server.app import create_app
        from checks.bot.server.workers import Workers
    except ModuleNotFoundError as error:
        raise CannotCheck(
            f"The server needs the package {error.name}, which is not installed.",
            "Install Paddock with its `bot` extra: `pip install '.[bot]'` in a clone.",
        ) from None

    webhook_secret = os.environ.get("CHECKS_WEBHOOK_SECRET", "").strip()
    if not webhook_secret:
        raise CannotCheck(
            "There is no webhook secret, so the server could not tell GitHub's events from forged ones.",
            "Set CHECKS_WEBHOOK_SECRET to the secret in the webhook's settings on GitHub.",
        )
    _log_to_stderr()
    account = Account(dry_run)
    repositories = repositories or []
    if not repositories and not account.has_app_key:
        raise CannotCheck(
            "Without a GitHub App, the server cannot find out which repositories to serve.",
            "Pass --repo OWNER/NAME for each of them.",
        )
    for repository in repositories:
        validate_repository_name(repository)

    app = create_app(Workers(account, repositories, lang, settle), os.fsencode(webhook_secret))
    listener = _listen(host, port)
    print(f"Listening on {host}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    config = uvicorn.Config(app, log_level="warning", limit_concurrency=_MAX_SERVER_CONNECTIONS)
    uvicorn.Server(config).run([listener])


def doctor(repository: Repo = None, lang: Language = None) -> None:
    """Check a repository's settings on GitHub, and say what to change. An administrator's token can read them all."""
    from checks.bot.doctor.examination import Examination
    from checks.cli.delivery import EXIT
    from checks.report.text import terminal_safe

    marks = {"good": "✓", "bad": "✗", "unknown": "?"}
    statuses = set()
    with _open_session(repository, dry_run=True, lang=lang) as session:
        examination = Examination(session)
        say = examination.default_branch.settings.say
        for diagnosis in examination.run():
            statuses.add(diagnosis.status)
            print(marks[diagnosis.status], say(f"doctor.{diagnosis.topic}"))
            for advice in diagnosis.advice:
                print(terminal_safe(f"    {say.render(advice)}"))
    raise Exit(EXIT["fail" if "bad" in statuses else "incomplete" if "unknown" in statuses else "pass"])


def live_text(number: int, repository: str | None) -> PullRequest:
    """Return a pull request's current title and description, for `checks lint --pr`.

    They are read from the API, because a job that is rerun gets its original event, whose title may have been edited
    since. The event is used only if GitHub is unavailable.
    """
    from checks.bot.github.client import log
    from checks.bot.github.errors import GitHubUnavailable
    from checks.bot.github.payloads import PullRequestPayload

    try:
        with _open_session(repository, dry_run=True, lang=None) as session:
            return session.api.get(PullRequestPayload, f"pulls/{number}").text
    except GitHubUnavailable as error:
        text_from_event = _text_from_event(number)
        if text_from_event is None:
            raise
        log.warning("%s Checking the event's title and description instead.", error.cause)
        return text_from_event


def _text_from_event(number: int) -> PullRequest | None:
    from checks.bot.github.payloads import pull_request_text

    match _read_actions_event():
        case {"pull_request": {"title": str(title), "body": body, "base": {"ref": str(base)}} as pull_request}:
            if pull_request.get("number") == number:
                user = pull_request.get("user") or {}
                return pull_request_text(title, body, base, user.get("login", ""))
    return None


@contextmanager
def _open_session(repository: str | None, dry_run: bool, lang: Lang | None) -> Iterator["RepoSession"]:
    from checks.bot.github.account import Account
    from checks.bot.repo_session import RepoSession

    if not repository:
        raise CannotCheck("No repository was given.", "Pass --repo OWNER/NAME, or set GITHUB_REPOSITORY.")
    _log_to_stderr()
    with closing(RepoSession(Account(dry_run), repository, lang)) as session:
        yield session


def _select_pull_requests(session: "RepoSession", number: int | None) -> "Iterable[int | MergeGroup]":
    """Return the pull requests that the options ask for, or else those that the GitHub Actions event is about."""
    from checks.bot.events import MergeGroup, event_target, pull_request_numbers
    from checks.bot.github.client import log

    if number:
        return [number]
    if "GITHUB_EVENT_PATH" not in os.environ:
        raise CannotCheck("No pull request was given.", "Pass --pr NUMBER. Only GitHub Actions can do without it.")

    target = event_target(_read_actions_event(), include_all_comments=True)
    if isinstance(target, MergeGroup):
        return [target]
    numbers = pull_request_numbers(session.api, {target}) if target else []
    if not numbers:
        log.info("There is no open pull request to update.")
    return numbers


def _try_reconcile(
    session: "RepoSession", number: "int | MergeGroup", given_reports: "list[Report] | None", is_only_one: bool
) -> "RefreshOutcome | None":
    """Update one pull request. If that fails but other pull requests may still succeed, return None."""
    from checks.bot.github.client import log
    from checks.bot.github.errors import GitHubUnavailable
    from checks.bot.reconcile import reconcile

    try:
        return reconcile(session, number, given_reports)
    except CannotCheck as error:
        is_rate_limit = isinstance(error, GitHubUnavailable) and error.retry_after  # that applies to the others too
        if is_only_one or is_rate_limit:
            raise
        log.warning("Pull request %s: %s", number, error.cause)
        return None


def _worst_verdict(verdicts: "Collection[Verdict]") -> "Verdict":
    if "fail" in verdicts:
        return "fail"
    if "incomplete" in verdicts:
        return "incomplete"
    return "pass"


def _read_actions_event() -> Any:
    """Return the event that started the GitHub Actions job, or None outside GitHub Actions."""
    from checks.core.files import read_text

    path = os.environ.get("GITHUB_EVENT_PATH")
    if not path:
        return None
    try:
        return json.loads(read_text(Path(path), "the event", _MAX_EVENT_FILE_BYTES))
    except (ValueError, RecursionError):
        raise CannotCheck(
            f"The event file {path} is not valid JSON.", "Check GITHUB_EVENT_PATH, or pass --pr NUMBER."
        ) from None


def _read_given_report(path: Path) -> "Report":
    from checks.git.saved_report import read_saved_report

    report = read_saved_report(path)
    if report.coverage and not report.lines:
        raise CannotCheck(
            f"{path} does not list the lines that the tests ran, which the bot needs to compute coverage.",
            "Create the report with `checks run --for-post`.",
        )
    if report.change and report.change.uncommitted:
        first_path, *other_paths = report.change.uncommitted
        others = f" and {len(other_paths)} more" if other_paths else ""
        raise CannotCheck(
            f"{path} is not a report of a commit, because it includes uncommitted changes to `{first_path}`{others}.",
            "Commit and push those changes, or undo them, and run the tests again. Add generated files to .gitignore.",
        )
    return report


def _listen(host: str, port: int) -> "socket.socket":
    import socket

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise CannotCheck(f"Cannot listen on {host}:{port}: {error.strerror}.", "Change --host or --port.") from None


def _log_to_stderr() -> None:
    import logging

    from checks.bot.github.client import log
    from checks.report.text import terminal_safe

    class SafeFormatter(logging.Formatter):
        """A log line may quote a pull request, so its escape sequences and workflow commands are disabled."""

        def format(self, record: logging.LogRecord) -> str:
            line = terminal_safe(super().format(record))
            if record.levelno >= logging.WARNING and os.environ.get("GITHUB_ACTIONS") == "true":
                return f"::warning::{line}"  # GitHub Actions shows this on the summary page of the run
            return line

    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(SafeFormatter())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)
