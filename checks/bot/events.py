"""Which pull requests an event is about. Nothing else of it is used: it may be late, repeated or out of order."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from checks.bot.backport import backport_targets
from checks.bot.commands import commands_in
from checks.bot.github.client import PAGE, Api
from checks.bot.github.payloads import PullRequestPayload
from checks.bot.jobs import OURS


@dataclass(frozen=True)
class Head:
    """An event of a fork's run lists no pull requests, so they are found by their head."""

    sha: str
    label: str | None = None  # `owner:branch`


@dataclass(frozen=True)
class AllPullRequests:
    pass


Target = int | Head | AllPullRequests


def event_target(event: Any, every_comment: bool = False) -> Target | None:
    """None for an event that can change nothing, such as the echo of our own comment.

    In Actions `every_comment` counts, because its run may have taken the place of one that was waiting with a command.
    """
    match event:
        case {"pull_request": {"number": int(number)}}:
            return number
        case {"issue": {"number": int(number), "pull_request": _}, "comment": {"body": str(body)}}:
            before = json.dumps(event.get("changes"))  # an edit may have taken a `/skip-ci` away
            return number if every_comment or commands_in(body) or "/skip-ci" in before.lower() else None
        case {"workflow_run": {"head_sha": str(sha)} as run}:
            match run:
                case {"head_repository": {"owner": {"login": str(owner)}}, "head_branch": str(branch)}:
                    return Head(sha, f"{owner}:{branch}")
            return Head(sha)
        case {"check_run": {"external_id": str(mark)}, "action": "created" | "completed"} if mark.startswith(OURS):
            return None
        case (
            {"workflow_job": {"head_sha": str(sha)}}
            | {"check_run": {"head_sha": str(sha)}}
            | {"check_suite": {"head_sha": str(sha)}}
            | {"sha": str(sha), "context": _}
        ):
            return Head(sha)
    return None


def pull_request_numbers(api: Api, targets: set[Target]) -> list[int]:
    numbers = {target for target in targets if isinstance(target, int)}
    heads = [target for target in targets if isinstance(target, Head)]
    if AllPullRequests() in targets:
        return sorted(numbers.union(_sweep(api)))
    label = heads[0].label if len(heads) == 1 else None  # then one request will do, however many are open
    if label and (found := {pull.number for pull in api.pages(PullRequestPayload, "pulls", head=label)}):
        return sorted(numbers | found)
    if shas := {head.sha for head in heads}:
        numbers.update(pull.number for pull in api.pages(PullRequestPayload, "pulls") if pull.head.sha in shas)
    return sorted(numbers)


def _sweep(api: Api) -> Iterator[int]:
    yield from (pull.number for pull in api.pages(PullRequestPayload, "pulls"))
    closed = islice(api.pages(PullRequestPayload, "pulls", state="closed", sort="updated", direction="desc"), PAGE)
    yield from (pull.number for pull in closed if backport_targets(pull))
