"""The commands that talk to GitHub."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from checks.cli.options import DryRun, Format, Language, Output, Pr, Repo
from checks.core.change import PullRequest
from checks.core.errors import CannotCheck
from checks.core.messages import Lang

if TYPE_CHECKING:
    from checks.bot.pull_request_context import RepoSession
    from checks.core.report import Report

_MAX_EVENT_BYTES = 32 << 20
ExitZero = Annotated[bool, Option("--exit-zero", help="Exit 0 whatever the verdict, once it has been published.")]


def post(
    reports: Annotated[
        list[Path] | None,
        Argument(metavar="[REPORT]...", help="From `checks run --for-post`. Default: the tests workflow's artifacts."),
    ] = None,
    number: Pr = None,
    everything: Annotated[bool, Option("--all", help="Every open pull request.")] = False,
    repository: Repo = None,
    dry_run: DryRun = False,
    exit_zero: ExitZero = False,
    form: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Bring a pull request's comments, check and labels up to date, and carry out its commands."""
    from checks.bot.github.client import GitHubUnavailable, log
    from checks.bot.reconcile import reconcile
    from checks.cli.delivery import EXIT, Delivery

    delivery = Delivery.prepare(form, output, lang, *reports or ())
    given = [_handed(path) for path in reports] if reports else None
    verdicts, missed = [report.verdict for report in given or ()], False
    try:
        with _repo_session(repository, dry_run, lang) as session:
            numbers = _numbers(session, number, everything)
            for each in numbers:
                try:
                    outcome = reconcile(session, each, given)
                except GitHubUnavailable as error:
                    if len(numbers) == 1 or error.wait:
                        raise
                    log.warning("Pull request %s: %s", each, error.cause)  # the others may fare better
                    missed = True
                    continue
                missed = missed or (exit_zero and outcome.unpublished)
                if report := outcome.report:
                    verdicts.append(report.verdict)
                    log.info("Pull request %s: %s", each, report.verdict)
                    if len(numbers) == 1:
                        delivery.deliver(report, annotate=bool(outcome.unwritten))
    except GitHubUnavailable as error:
        if not given:
            raise
        log.warning("%s The verdict is that of the reports alone.", error.cause)
    if missed:
        raise Exit(EXIT["incomplete"])
    raise Exit(0 if exit_zero else EXIT[min(verdicts, default="pass")])  # `fail` sorts first, and `pass` last


def status(
    number: Pr = None,
    repository: Repo = None,
    dry_run: DryRun = False,
    exit_zero: ExitZero = False,
    form: Format = None,
    output: Output = None,
    lang: Language = None,
) -> None:
    """Summarise a pull request's CI, with the cause of each failure, and keep that in a comment."""
    from checks.bot.reconcile import reconcile
    from checks.bot.status_formats import RENDERERS
    from checks.cli.delivery import EXIT, Delivery

    delivery, verdicts = Delivery.prepare(form, output, lang), []
    if delivery.form not in RENDERERS:
        raise CannotCheck(f"A CI status has no {delivery.form} form.", f"The choices are: {', '.join(RENDERERS)}.")
    with _repo_session(repository, dry_run, lang) as session:
        for each in _numbers(session, number, everything=False):
            if found := reconcile(session, each, only_status=True).status:
                verdicts.append(found.verdict)
                say = delivery.settings.say
                receipt = say("progress.wrote", verdict=say(f"verdict.{found.verdict}"), path=output)
                delivery.send(RENDERERS[delivery.form](found, delivery.settings.templates), receipt)
    raise Exit(0 if exit_zero else EXIT[min(verdicts, default="pass")])


def serve(
    repositories: Annotated[
        list[str] | None,
        Option("--repo", metavar="OWNER/NAME", help="Serve this; repeat for more. Default: all that the App has."),
    ] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="NUMBER", help="0 takes any free one.")] = 8080,
    settle: Annotated[float, Option(min=0, metavar="SECONDS", help="How long to gather a burst of events.")] = 2,
    dry_run: DryRun = False,
    lang: Language = None,
) -> None:
    """Do what `post` does on every webhook event, and sweep open pull requests every 30 minutes."""
    import socket

    from checks.bot.github.account import Account, validate_repository_name

    try:
        import uvicorn

        from checks.bot.server.app import create_app
        from checks.bot.server.workers import Workers
    except ModuleNotFoundError as error:
        raise CannotCheck(
            f"The server needs {error.name}.",
            "Install Paddock with its `bot` extra: `pip install '.[bot]'` in a clone.",
        ) from None
    if not (secret := os.environ.get("CHECKS_WEBHOOK_SECRET", "").strip()):
        raise CannotCheck("There is no webhook secret.", "Set CHECKS_WEBHOOK_SECRET to the one that GitHub has.")
    _log_to_stderr()
    account = Account(dry_run)
    if not repositories and not account.is_app:
        raise CannotCheck("With a token, the server has to be told what to serve.", "Give --repo OWNER/NAME.")
    workers = Workers(account, [validate_repository_name(name) for name in repositories or ()], lang, settle)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise CannotCheck(f"Cannot listen on {host}:{port}: {error.strerror}.", "Change --host or --port.") from None
    print(f"Listening on {host}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    config = uvicorn.Config(create_app(workers, os.fsencode(secret)), log_level="warning", limit_concurrency=512)
    uvicorn.Server(config).run([listener])


def live_text(number: int, repository: str | None) -> PullRequest:
    """A job that is run again is handed the old event, whose title may have been edited since."""
    from checks.bot.github.client import GitHubUnavailable, log
    from checks.bot.github.payloads import PullRequestPayload, pull_request_text

    try:
        with _repo_session(repository, True, None) as session:
            return session.api.get(PullRequestPayload, f"pulls/{number}").text
    except GitHubUnavailable as error:
        match _event():
            case {"pull_request": {"title": str(title), "body": body, "base": {"ref": str(base)}} as pull}:
                if pull.get("number") == number:
                    log.warning("%s Checking the event's title and description instead.", error.cause)
                    return pull_request_text(title, body, base, (pull.get("user") or {}).get("login", ""))
        raise


@contextmanager
def _repo_session(repository: str | None, dry_run: bool, lang: Lang | None) -> Iterator["RepoSession"]:
    from checks.bot.github.account import Account
    from checks.bot.pull_request_context import RepoSession

    if not repository:
        raise CannotCheck("No repository is named.", "Give --repo OWNER/NAME, or set GITHUB_REPOSITORY.")
    _log_to_stderr()
    with closing(RepoSession(Account(dry_run), repository, lang)) as session:
        yield session


def _numbers(session: "RepoSession", number: int | None, everything: bool) -> list[int]:
    from checks.bot.events import AllPullRequests, event_target, pull_request_numbers
    from checks.bot.github.client import log

    if number and everything:
        raise CannotCheck("--pr and --all were both given.", "Give one of them.")
    if not (number or everything or "GITHUB_EVENT_PATH" in os.environ):
        raise CannotCheck("No pull request is named.", "Give --pr NUMBER. In GitHub Actions the event names it.")
    target = number or (AllPullRequests() if everything else event_target(_event(), every_comment=True))
    if not (numbers := pull_request_numbers(session.api, {target}) if target else []):
        log.info("There is no open pull request to look at.")
    return numbers


def _event() -> Any:
    from checks.core.files import read_text

    if not (path := os.environ.get("GITHUB_EVENT_PATH")):
        return None
    try:
        return json.loads(read_text(Path(path), "the event", _MAX_EVENT_BYTES))
    except (ValueError, RecursionError):
        raise CannotCheck(f"The event {path} is not JSON.", "Check GITHUB_EVENT_PATH, or give --pr NUMBER.") from None


def _handed(path: Path) -> "Report":
    from checks.git.saved_report import read_saved_report

    report = read_saved_report(path)
    if report.coverage and not report.lines:
        raise CannotCheck(f"{path} does not hold the lines that ran.", "Make it with `checks run --for-post`.")
    return report


def _log_to_stderr() -> None:
    """What is logged may quote a pull request, so it is made plain like any other output."""
    import logging

    from checks.bot.github.client import log
    from checks.report.text import terminal_safe

    class Plain(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            warning = record.levelno > logging.INFO and os.environ.get("GITHUB_ACTIONS") == "true"
            return "::warning::" * warning + terminal_safe(super().format(record))

    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(Plain())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
