"""Checks that the right people have approved the pull request's current head commit."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from checks.bot.gates.guarded_files import changed_guarded_files
from checks.bot.github.payloads import Review
from checks.bot.policy import BotKeys, RequiredApproval
from checks.bot.pull_request_context import PullRequestContext
from checks.context import RunContext
from checks.core.messages import NameList
from checks.core.observation import Observation
from checks.core.paths import PathSet

_MAX_REVIEWERS_SHOWN = 10


@dataclass(frozen=True)
class _TriggeredApproval:
    """An `[[approvals]]` entry that applies to the change, with the first place where it applies."""

    approval: RequiredApproval
    path: str
    line: int | None = None


def check_approvals(context: PullRequestContext) -> Iterator[Observation]:
    """Report each `[[approvals]]` entry that is not met, and guarded files that no maintainer has approved."""
    triggered_approvals = []
    for approval in BotKeys.of(context.settings.policy).approvals:
        triggered = _find_first_trigger(context.run_context, approval)
        if triggered:
            triggered_approvals.append(triggered)
    guarded_files = changed_guarded_files(context.run_context)
    if not triggered_approvals and not guarded_files:
        return  # which saves the request for the reviews

    approvers = _approvers_of_head(context)
    lowercase_approvers = {login.lower() for login in approvers}
    for triggered in triggered_approvals:
        approval = triggered.approval
        if not any(reviewer.lower() in lowercase_approvers for reviewer in approval.reviewers):
            facts = {"name": approval.name, "reviewers": NameList(approval.reviewers, _MAX_REVIEWERS_SHOWN)}
            yield Observation("approval-required", facts, path=triggered.path, line=triggered.line)

    if guarded_files and not any(context.is_maintainer(login) for login in approvers):
        yield Observation("approval-guarded", {"paths": NameList(guarded_files), "count": len(guarded_files)})


def _find_first_trigger(run_context: RunContext, approval: RequiredApproval) -> _TriggeredApproval | None:
    paths = PathSet(approval.paths, run_context.project.root)
    for file in run_context.change.files:
        is_in_paths = file.path in paths or (file.old_path is not None and file.old_path in paths)
        if approval.paths and not is_in_paths:
            continue
        if approval.added is None:
            return _TriggeredApproval(approval, file.path)
        for line, text in file.added_lines.items():
            if re.search(approval.added, text):
                return _TriggeredApproval(approval, file.path, line)
    return None


def _approvers_of_head(context: PullRequestContext) -> list[str]:
    """Return the logins of the people whose latest decision is an approval of the current head."""
    pull_request = context.pull_request
    latest_decisions: dict[str, Review] = {}
    for review in context.api.paginate(Review, f"pulls/{pull_request.number}/reviews"):
        # An approval, a request for changes or a dismissal replaces the previous decision. A comment does not.
        if review.state not in ("COMMENTED", "PENDING"):
            latest_decisions[review.author] = review

    approvers = []
    for login, review in latest_decisions.items():
        if review.state == "APPROVED" and review.commit_id == context.head_sha:
            approvers.append(login)

    # Self-approval does not apply to a fork, because people other than the author may be able to push to it.
    is_from_fork = pull_request.head.repo != pull_request.base.repo
    if BotKeys.of(context.settings.policy).bot.self_approval and not is_from_fork:
        approvers.append(pull_request.author)
    return approvers
