"""Checks that the right people have approved the pull request's current head commit."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from checks.bot.gates.code_owners import owners_of, read_code_owners
from checks.bot.gates.guarded_files import changed_guarded_files
from checks.bot.gates.reviewers import Approvers
from checks.bot.github.payloads import Review
from checks.bot.policy import CODE_OWNERS, BotKeys, RequiredApproval
from checks.bot.pull_request_context import PullRequestContext
from checks.context import RunContext
from checks.core.change import ChangedFile
from checks.core.messages import NameList
from checks.core.observation import Observation
from checks.core.paths import PathSet

_MAX_REVIEWERS_SHOWN = 10


@dataclass(frozen=True)
class _TriggeredApproval:
    """An `[[approvals]]` entry that applies to the change, with the first place where it applies."""

    name: str
    reviewers: tuple[str, ...]
    path: str
    line: int | None = None


def check_approvals(context: PullRequestContext) -> Iterator[Observation]:
    """Report each `[[approvals]]` entry that is not met, and guarded files that no maintainer has approved."""
    triggered_approvals: list[_TriggeredApproval] = []
    for approval in BotKeys.of(context.settings.policy).approvals:
        triggered_approvals += _needed_approvals(context, approval)
    guarded_files = changed_guarded_files(context.run_context)
    if not triggered_approvals and not guarded_files:
        return  # which saves the request for the reviews

    approvers = Approvers(context.api, _approvers_of_head(context))
    for triggered in triggered_approvals:
        reviewers = triggered.reviewers
        if approvers.include_one_of(reviewers):
            continue
        facts: dict[str, object] = {"name": triggered.name, "reviewers": NameList(reviewers, _MAX_REVIEWERS_SHOWN)}
        unreadable_teams = approvers.unreadable_teams(reviewers)
        facts["teams"] = NameList(unreadable_teams)
        fix = "approval-required.fix-team" if unreadable_teams else None
        yield Observation("approval-required", facts, path=triggered.path, line=triggered.line, fix=fix)

    if guarded_files and not any(context.is_maintainer(login) for login in approvers.logins):
        yield Observation("approval-guarded", {"paths": NameList(guarded_files), "count": len(guarded_files)})


def _needed_approvals(context: PullRequestContext, approval: RequiredApproval) -> list[_TriggeredApproval]:
    """Return one approval for each different set of reviewers. Only code owners differ from file to file."""
    named = tuple(reviewer for reviewer in approval.reviewers if reviewer != CODE_OWNERS)
    owner_rules = read_code_owners(context.settings.top) if CODE_OWNERS in approval.reviewers else None
    needed: dict[tuple[str, ...], _TriggeredApproval] = {}
    for file, line in _triggers(context.run_context, approval):
        for path in filter(None, (file.path, file.old_path)):
            reviewers = named
            if owner_rules is not None:
                # GitHub does not let authors approve their own pull requests, so their own files need nobody else.
                author = context.pull_request.author.lower()
                owners = tuple(owner for owner in owners_of(path, owner_rules) if owner.lower() != author)
                reviewers = owners and (*owners, *named)
            if reviewers:
                needed.setdefault(reviewers, _TriggeredApproval(approval.name, reviewers, file.path, line))
    return list(needed.values())


def _triggers(run_context: RunContext, approval: RequiredApproval) -> Iterator[tuple[ChangedFile, int | None]]:
    """Yield each file to which the entry applies, with the first line that matches `added`."""
    paths = PathSet(approval.paths, run_context.project.root)
    for file in run_context.change.files:
        is_in_paths = file.path in paths or (file.old_path is not None and file.old_path in paths)
        if approval.paths and not is_in_paths:
            continue
        if approval.added is None:
            yield file, None
            continue
        for line, text in file.added_lines.items():
            if re.search(approval.added, text):
                yield file, line
                break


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
