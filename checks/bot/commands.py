"""The commands that people give in comments. Our reaction on a comment says that it has been dealt with."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from checks.bot.ci_status import Job
from checks.bot.comments import kind_of
from checks.bot.github.client import GitHubRefused
from checks.bot.github.payloads import Authored, Comment, Run
from checks.bot.pull_request_context import PullRequestContext
from checks.bot.state import BotState
from checks.core.markdown_document import parse_markdown
from checks.core.workflow_names import REQUIRED_CHECK, SUITE_JOB_PREFIX
from checks.report import comments as render

_COMMAND = re.compile(r"/(re-?run|recheck|skip-ci|help)(?:\s+(.*))?", re.IGNORECASE)
_ALL_FAILED = ("all-failed", "")
_MOST_AT_ONCE = 20
_DONE, _DENIED, _UNCLEAR = "+1", "-1", "confused"


@dataclass(frozen=True)
class Command:
    name: str
    job: str


def commands_in(body: str) -> list[Command]:
    """Each on a line of its own. A quotation or a code block holds none."""
    if not _COMMAND.search(body):
        return []
    matches = (_COMMAND.fullmatch(line.text) for line in parse_markdown(body).lines if line.kind == "text")
    found = (
        Command(match[1].lower().replace("rerun", "re-run"), " ".join((match[2] or "").strip("`'\"").split()))
        for match in matches
        if match
    )
    return list(dict.fromkeys(found))[:_MOST_AT_ONCE]


def suite_named(name: str) -> str:
    """The suite that a job's name stands for, if it is one of ours."""
    return name.lower().rpartition(" / ")[2].removeprefix(SUITE_JOB_PREFIX)


def answers_to(job: Job, name: str) -> bool:
    """To its name, alone or after its workflow's. Our own check can be neither skipped nor rerun."""
    return job.label != REQUIRED_CHECK and name.lower() in (job.label.lower(), job.name.lower(), suite_named(job.name))


def skips(pr: PullRequestContext, memory: BotState) -> dict[str, str]:
    """The names that maintainers have skipped since the last push, and who did."""
    return {
        command.job: comment.login
        for comment, commands in _orders(pr, memory.since)
        for command in commands
        if command.name == "skip-ci" and pr.is_maintainer(comment.login)
    }


def obey(pr: PullRequestContext, memory: BotState, jobs: Sequence[Job]) -> BotState:
    """Acts first and reacts last, so that a command is never lost. Doing one twice changes nothing."""
    for comment, commands in list(_orders(pr, memory.handled))[:_MOST_AT_ONCE]:
        reactions = f"issues/comments/{comment.id}/reactions"
        earlier = pr.api.pages(Authored, reactions) if comment.reactions.total_count else ()
        if not any(reaction.login == pr.login for reaction in earlier):
            pr.api.write("POST", reactions, {"content": _carry_out(pr, comment, commands, jobs, memory)})
        memory = memory.model_copy(update={"handled": comment.id})
    return memory


def _orders(pr: PullRequestContext, after: int) -> Iterator[tuple[Comment, list[Command]]]:
    for comment in pr.comments.all:
        if comment.id > after and not kind_of(comment, pr.login) and (commands := commands_in(comment.body)):
            yield comment, commands


def _carry_out(
    pr: PullRequestContext, comment: Comment, commands: Sequence[Command], jobs: Sequence[Job], memory: BotState
) -> str:
    """Returns the reaction. Only those who may give a command get a reply, so that strangers cannot make us talk."""
    templates, problems = pr.settings.templates, []
    for command in commands:
        if command.name in ("help", "recheck"):  # every visit checks again
            continue
        by_author = command.name == "re-run" and comment.login == pr.pull.login
        if not (by_author or pr.is_maintainer(comment.login)):
            return _DENIED
    for command in commands:
        if command.name == "help":
            pr.comments.say("help", render.reply(templates, "help"))
        elif command.name == "re-run":
            problems += _rerun(pr, command.job, jobs)
        elif command.name == "skip-ci" and comment.id <= memory.since:
            problems.append(templates.say("command.pushed", head=memory.head[:7]))
        elif command.name == "skip-ci" and suite_named(command.job) not in map(str.lower, pr.settings.policy.suites):
            problems += _unknown(pr, command.job, jobs)
    if problems:
        pr.comments.say(f"reply-{comment.id}", render.reply(templates, "problems", problems=problems))
    return _UNCLEAR if problems else _DONE


def _unknown(pr: PullRequestContext, name: str, jobs: Sequence[Job]) -> list[str]:
    if any(answers_to(job, name) for job in jobs):
        return []
    names = sorted({job.name for job in jobs if job.label != REQUIRED_CHECK})
    near = get_close_matches(name[:200], names, 3) or names
    return [pr.settings.say("command.unknown", name=name[:200] or "-", near=pr.settings.say.some(near, 5) or "-")]


def _rerun(pr: PullRequestContext, name: str, jobs: Sequence[Job]) -> list[str]:
    say, everything = pr.settings.say, name.lower() in _ALL_FAILED
    named = [
        job
        for job in jobs
        if (job.state == "failed" and job.label != REQUIRED_CHECK if everything else answers_to(job, name))
    ]
    if not named:
        return [say("command.none-failed")] if everything else _unknown(pr, name, jobs)
    problems = [say("command.foreign", name=job.label) for job in named if not job.run_id]
    for job in {job.run_id: job for job in named if job.run_id}.values():  # a run takes one rerun at a time
        run = f"actions/runs/{job.run_id}"
        path = (
            f"{run}/rerun"
            if not job.id
            else f"{run}/rerun-failed-jobs"
            if everything
            else f"actions/jobs/{job.id}/rerun"
        )
        if problem := _start(pr, run, path):
            problems.append(say("command.refused", name=job.label, said=problem))
    return problems


def _start(pr: PullRequestContext, run: str, path: str) -> str | None:
    before = pr.api.get(Run, run)
    if before.awaits_approval:  # to run it again would be to approve it
        return pr.settings.say("reason.awaits-approval")
    if before.status != "completed":
        return pr.settings.say("command.running")
    try:
        pr.api.write("POST", path, landed=lambda: pr.api.get(Run, run).run_attempt > before.run_attempt)
    except GitHubRefused as error:
        return error.said
    return None
