"""Carries out the commands in a pull request's comments.

The bot marks a comment as handled by adding a reaction to it. It reacts only after it has acted, so a crash cannot
lose a command. A crash can make it act twice, which does no harm.

A *refresh* is one pass of the bot over a pull request, in which it brings its comments and its check up to date.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from checks.bot.ci.job_names import SETUP_SKIP, job_has_name, to_suite_name
from checks.bot.ci.model import Job
from checks.bot.commands.parse import Command, parse_commands
from checks.bot.commands.rerun import rerun_jobs, unknown_job_message
from checks.bot.comments import bot_comment_kind
from checks.bot.github.payloads import AuthoredResource, Comment
from checks.bot.pull_request_context import PullRequestContext
from checks.bot.state import BotState
from checks.core.messages import Message
from checks.core.suite_jobs import split_job_name
from checks.report.comments import render_reply

_MAX_COMMENTS_PER_REFRESH = 20
_REACTION_DONE = "+1"
_REACTION_NOT_ALLOWED = "-1"
_REACTION_FAILED = "confused"


@dataclass(frozen=True)
class _CommandComment:
    comment: Comment
    commands: Sequence[Command]


def handle_new_commands(context: PullRequestContext, state: BotState, jobs: Sequence[Job]) -> BotState:
    """Carry out the commands that have not been handled yet, and return a state that records them as handled."""
    new_comments = _find_command_comments(context, after_id=state.last_handled_comment)
    for command_comment in new_comments[:_MAX_COMMENTS_PER_REFRESH]:
        comment = command_comment.comment
        # The state is lost if someone deletes the bot's comment that stores it, but the reaction remains.
        if not _has_bot_reaction(context, comment):
            reaction = _handle_comment(context, command_comment, state, jobs)
            context.api.write("POST", _reactions_path(comment), {"content": reaction})
        state = state.model_copy(update={"last_handled_comment": comment.id})
    return state


def find_skips(context: PullRequestContext, state: BotState) -> dict[str, str]:
    """Return each job name that a maintainer has skipped since the last push, with that maintainer's login.

    Skips are not stored. They are read from the comments every time, so deleting a comment undoes its skip.
    """
    skips = {}
    for command_comment in _find_command_comments(context, after_id=state.last_comment_before_head):
        author = command_comment.comment.author
        for command in command_comment.commands:
            is_skip = command.name == "skip-ci" and not _is_one_job_of_suite(context, command.job_name)
            if is_skip and context.is_maintainer(author):
                skips[command.job_name] = author
    return skips


def _is_one_job_of_suite(context: PullRequestContext, name: str) -> bool:
    """Return whether the name is one such as `suite unit (1 of 4)`."""
    job_name = to_suite_name(name)
    suite_name = split_job_name(job_name)[0]
    return suite_name != job_name and suite_name in map(str.lower, context.settings.policy.suites)


def _find_command_comments(context: PullRequestContext, after_id: int) -> list[_CommandComment]:
    found = []
    for comment in context.comments.all:
        if comment.id <= after_id or bot_comment_kind(comment, context.bot_login):
            continue
        commands = parse_commands(comment.body)
        if commands:
            found.append(_CommandComment(comment, commands))
    return found


def _reactions_path(comment: Comment) -> str:
    return f"issues/comments/{comment.id}/reactions"


def _has_bot_reaction(context: PullRequestContext, comment: Comment) -> bool:
    if not comment.reactions.total_count:
        return False
    reactions = context.api.paginate(AuthoredResource, _reactions_path(comment))
    return any(reaction.author == context.bot_login for reaction in reactions)


def _handle_comment(
    context: PullRequestContext, command_comment: _CommandComment, state: BotState, jobs: Sequence[Job]
) -> str:
    """Carry out the commands of one comment, and return the reaction that the comment should get."""
    comment = command_comment.comment
    if not all(_is_allowed(context, comment.author, command) for command in command_comment.commands):
        return _REACTION_NOT_ALLOWED  # there is no reply, so that outsiders cannot make the bot flood a conversation

    # `/recheck` needs no action here, because every refresh checks the pull request again.
    templates = context.settings.templates
    problems: list[Message] = []
    for command in command_comment.commands:
        if command.name == "help":
            context.comments.publish("help", render_reply(templates, "help"))
        elif command.name == "re-run":
            problems += rerun_jobs(context, command.job_name, jobs)
        elif command.name == "skip-ci":
            problems += _validate_skip(context, comment, command.job_name, state, jobs)
    if not problems:
        return _REACTION_DONE

    sentences = [templates.say.render(problem) for problem in problems]
    context.comments.publish(f"reply-{comment.id}", render_reply(templates, "problems", problems=sentences))
    return _REACTION_FAILED


def _is_allowed(context: PullRequestContext, login: str, command: Command) -> bool:
    if command.name in ("help", "recheck"):
        return True
    if command.name == "re-run" and login == context.pull_request.author:
        return True
    return context.is_maintainer(login)


def _validate_skip(
    context: PullRequestContext, comment: Comment, name: str, state: BotState, jobs: Sequence[Job]
) -> list[Message]:
    """Return the reason why a `/skip-ci` has no effect, if there is one. `find_skips` is what applies a skip."""
    if comment.id <= state.last_comment_before_head:
        return [Message("command.pushed", head=state.head[:7])]
    # A suite can be skipped before its job has appeared.
    suite_names = {suite.lower() for suite in context.settings.policy.suites}
    if _is_one_job_of_suite(context, name):
        return [Message("command.one-of-suite", suite=split_job_name(to_suite_name(name))[0])]
    if to_suite_name(name) in suite_names | {SETUP_SKIP} or any(job_has_name(job, name) for job in jobs):
        return []
    return [unknown_job_message(name, jobs)]
