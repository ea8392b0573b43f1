"""Works out which pull requests a webhook or GitHub Actions event is about.

Nothing else in an event is used, because events can arrive late, twice or out of order. The bot reads the pull
request's current state from the API instead.
"""

import json
from dataclasses import dataclass
from typing import Any

from checks.bot.backport import backport_targets
from checks.bot.ci.jobs import BOT_EXTERNAL_ID_PREFIX
from checks.bot.commands.parse import parse_commands
from checks.bot.github.client import GitHubApi
from checks.bot.github.payloads import PullRequestPayload


@dataclass(frozen=True)
class HeadCommit:
    """Stands for the open pull requests with this head. A CI event from a fork lists no pull request numbers."""

    sha: str
    branch_label: str | None = None
    """The head branch as `OWNER:BRANCH`, if the event names it."""


@dataclass(frozen=True)
class AllPullRequests:
    """Stands for a sweep. `sweep.py` says which pull requests that reaches."""


@dataclass(frozen=True)
class MergeGroup:
    """Stands for a commit in the merge queue."""

    sha: str

    def __str__(self) -> str:
        return f"merge group {self.sha:.7}"


RefreshTarget = int | HeadCommit | MergeGroup | AllPullRequests
"""What has to be brought up to date. An `int` is the number of a pull request."""


def event_target(event: Any, include_all_comments: bool = False) -> RefreshTarget | None:
    """Return what an event is about, or None if it cannot change anything, such as the event for the bot's comment.

    A comment matters only if it has a command. In GitHub Actions, pass `include_all_comments`: a new workflow run
    cancels a waiting one, so the run for an ordinary comment may have replaced the run for a command.
    """
    match event:
        case {"pull_request": {"number": int(number)}}:
            return number
        case {"issue": {"number": int(number), "pull_request": _}, "comment": {"body": str(body)}}:
            if include_all_comments or parse_commands(body) or _had_skip_before_edit(event):
                return number
        case {"workflow_run": {"event": "merge_group", "head_sha": str(sha)}}:
            return MergeGroup(sha)
        case {"workflow_run": {"head_sha": str(sha)} as run}:
            return HeadCommit(sha, _branch_label(run))
        case {"check_run": {"external_id": str(external_id)}, "action": "created" | "completed"} if (
            external_id.startswith(BOT_EXTERNAL_ID_PREFIX)
        ):
            return None  # the bot itself has just published this check run
        case (
            {"workflow_job": {"head_sha": str(sha)}}
            | {"check_run": {"head_sha": str(sha)}}
            | {"check_suite": {"head_sha": str(sha)}}
            | {"sha": str(sha), "context": _}  # a commit status
        ):
            return HeadCommit(sha)
    return None


def pull_request_numbers(api: GitHubApi, targets: set[RefreshTarget]) -> list[int]:
    """Return the numbers of the pull requests that `targets` name by number or by head, in ascending order."""
    numbers = {target for target in targets if isinstance(target, int)}
    heads = [target for target in targets if isinstance(target, HeadCommit)]
    if heads:
        numbers |= _numbers_with_heads(api, heads)
    return sorted(numbers)


def _had_skip_before_edit(event: Any) -> bool:
    """An edit that removes a `/skip-ci` undoes the skip. The event's `changes` holds the comment's previous text."""
    return "/skip-ci" in json.dumps(event.get("changes")).lower()


def _branch_label(workflow_run: Any) -> str | None:
    match workflow_run:
        case {"head_repository": {"owner": {"login": str(owner)}}, "head_branch": str(branch)}:
            return f"{owner}:{branch}"
    return None


def _numbers_with_heads(api: GitHubApi, heads: list[HeadCommit]) -> set[int]:
    if len(heads) == 1 and heads[0].branch_label:
        # Filtering by branch takes one request, however many pull requests are open.
        numbers = set()
        for pull_request in api.paginate(PullRequestPayload, "pulls", head=heads[0].branch_label, state="all"):
            if pull_request.state == "open" or (
                pull_request.head.sha == heads[0].sha and backport_targets(pull_request)
            ):
                numbers.add(pull_request.number)
        if numbers:
            return numbers
    shas = {head.sha for head in heads}
    open_pull_requests = api.paginate(PullRequestPayload, "pulls")
    return {pull_request.number for pull_request in open_pull_requests if pull_request.head.sha in shas}
