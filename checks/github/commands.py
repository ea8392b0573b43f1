"""The commands that people give in comments. Our reaction on a comment says that it has been dealt with."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from checks.github.client import Refused
from checks.github.comments import kind_of
from checks.github.payloads import Authored, Comment, Run
from checks.github.visit import Visit
from checks.model.conventions import CHECK, SUITE_JOB
from checks.model.jobs import Job
from checks.model.memory import Memory
from checks.report import comments as render
from checks.sources.markdown import parse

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
    matches = (_COMMAND.fullmatch(line.text) for line in parse(body).lines if line.kind == "text")
    found = (
        Command(match[1].lower().replace("rerun", "re-run"), " ".join((match[2] or "").strip("`'\"").split()))
        for match in matches
        if match
    )
    return list(dict.fromkeys(found))[:_MOST_AT_ONCE]


def suite_named(name: str) -> str:
    """The suite that a job's name stands for, if it is one of ours."""
    return name.lower().rpartition(" / ")[2].removeprefix(SUITE_JOB)


def answers_to(job: Job, name: str) -> bool:
    """To its name, alone or after its workflow's. Our own check can be neither skipped nor rerun."""
    return job.label != CHECK and name.lower() in (job.label.lower(), job.name.lower(), suite_named(job.name))


def skips(visit: Visit, memory: Memory) -> dict[str, str]:
    """The names that maintainers have skipped since the last push, and who did."""
    return {
        command.job: comment.login
        for comment, commands in _orders(visit, memory.since)
        for command in commands
        if command.name == "skip-ci" and visit.is_maintainer(comment.login)
    }


def obey(visit: Visit, memory: Memory, jobs: Sequence[Job]) -> Memory:
    """Acts first and reacts last, so that a command is never lost. Doing one twice changes nothing."""
    for comment, commands in list(_orders(visit, memory.handled))[:_MOST_AT_ONCE]:
        reactions = f"issues/comments/{comment.id}/reactions"
        earlier = visit.api.pages(Authored, reactions) if comment.reactions.total_count else ()
        if not any(reaction.login == visit.login for reaction in earlier):
            visit.api.write("POST", reactions, {"content": _carry_out(visit, comment, commands, jobs, memory)})
        memory = memory.model_copy(update={"handled": comment.id})
    return memory


def _orders(visit: Visit, after: int) -> Iterator[tuple[Comment, list[Command]]]:
    for comment in visit.comments.all:
        if comment.id > after and not kind_of(comment, visit.login) and (commands := commands_in(comment.body)):
            yield comment, commands


def _carry_out(visit: Visit, comment: Comment, commands: Sequence[Command], jobs: Sequence[Job], memory: Memory) -> str:
    """Returns the reaction. Only those who may give a command get a reply, so that strangers cannot make us talk."""
    templates, problems = visit.settings.templates, []
    for command in commands:
        if command.name in ("help", "recheck"):  # every visit checks again
            continue
        by_author = command.name == "re-run" and comment.login == visit.pull.login
        if not (by_author or visit.is_maintainer(comment.login)):
            return _DENIED
    for command in commands:
        if command.name == "help":
            visit.comments.say("help", render.reply(templates, "help"))
        elif command.name == "re-run":
            problems += _rerun(visit, command.job, jobs)
        elif command.name == "skip-ci" and comment.id <= memory.since:
            problems.append(templates.say("command.pushed", head=memory.head[:7]))
        elif command.name == "skip-ci" and suite_named(command.job) not in map(str.lower, visit.settings.policy.suites):
            problems += _unknown(visit, command.job, jobs)
    if problems:
        visit.comments.say(f"reply-{comment.id}", render.reply(templates, "problems", problems=problems))
    return _UNCLEAR if problems else _DONE


def _unknown(visit: Visit, name: str, jobs: Sequence[Job]) -> list[str]:
    if any(answers_to(job, name) for job in jobs):
        return []
    names = sorted({job.name for job in jobs if job.label != CHECK})
    near = get_close_matches(name[:200], names, 3) or names
    return [visit.settings.say("command.unknown", name=name[:200] or "-", near=visit.settings.say.some(near, 5) or "-")]


def _rerun(visit: Visit, name: str, jobs: Sequence[Job]) -> list[str]:
    say, everything = visit.settings.say, name.lower() in _ALL_FAILED
    named = [
        job for job in jobs if (job.state == "failed" and job.label != CHECK if everything else answers_to(job, name))
    ]
    if not named:
        return [say("command.none-failed")] if everything else _unknown(visit, name, jobs)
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
        if problem := _start(visit, run, path):
            problems.append(say("command.refused", name=job.label, said=problem))
    return problems


def _start(visit: Visit, run: str, path: str) -> str | None:
    before = visit.api.get(Run, run)
    if before.awaits_approval:  # to run it again would be to approve it
        return visit.settings.say("reason.awaits-approval")
    if before.status != "completed":
        return visit.settings.say("command.running")
    try:
        visit.api.write("POST", path, landed=lambda: visit.api.get(Run, run).run_attempt > before.run_attempt)
    except Refused as error:
        return error.said
    return None
