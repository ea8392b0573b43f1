"""Opens a backport for each `cherry-pick: BRANCH` label on a merged pull request.

A backport is a new pull request that applies the same commits to another branch, which is called its target. A
comment on the original pull request links to the backport, or says why there is none.
"""

import re
from dataclasses import asdict, dataclass
from typing import Literal
from urllib.parse import quote

from checks.bot.github.client import log
from checks.bot.github.errors import GitHubError, GitHubUnavailable
from checks.bot.github.payloads import Branch, Commit, PullRequestPayload
from checks.bot.pull_request_context import PullRequestContext
from checks.core.hashing import short_hash
from checks.core.markdown_document import parse_markdown
from checks.core.workflow_names import ACTIONS_LOGIN, BACKPORT_LABEL_PREFIX
from checks.report.comments import render_reply
from checks.steps.lint.policy import LintKeys

# GitHub's limits for a pull request.
_MAX_TITLE_LENGTH = 256
_MAX_BODY_LENGTH = 65_536
# Matches the `@` of `@octocat`, also when it is written as an HTML entity such as `&#64;`. It does not match after a
# letter or a digit, as in an e-mail address.
_MENTION = re.compile(r"(?<![^\W_])(?P<at_sign>@|&(?:#0*64|#x0*40|commat);)", re.IGNORECASE)


@dataclass(frozen=True)
class _BackportResult:
    """What happened to one backport. The fields that are not None become variables of reply.md.j2."""

    outcome: Literal["opened", "present", "no-branch", "conflict", "no-app", "failed"]
    """The last part of the key of the sentence in `[backport]` that describes the result."""
    number: int | str | None = None
    """The number of the backport's pull request."""
    url: str | None = None
    """The address of the backport's pull request."""
    picks: str | None = None
    """The arguments for `git cherry-pick`, if a person has to make the backport by hand."""
    files: list[str] | None = None
    """The files that conflict."""
    said: str | None = None
    """GitHub's error message."""


def backport_targets(pull_request: PullRequestPayload) -> list[str]:
    """Return the branches that a pull request's labels ask for. There are none until it is merged."""
    if not pull_request.merged_at:
        return []
    targets = []
    for label in pull_request.labels:
        if not label.name.lower().startswith(BACKPORT_LABEL_PREFIX):
            continue
        target = label.name[len(BACKPORT_LABEL_PREFIX) :].strip()
        if target and target != pull_request.base.ref:
            targets.append(target)
    return targets


def open_backports(context: PullRequestContext) -> None:
    for target in backport_targets(context.pull_request):
        branch = f"cherry-pick/{context.pull_request.number}/{target}"
        result = _backport(context, target, branch)
        variables = {name: value for name, value in asdict(result).items() if value is not None}
        text = render_reply(context.settings.templates, "backport", target=target, branch=branch, **variables)
        context.comments.publish(f"backport-{short_hash(target)}", text)


def _backport(context: PullRequestContext, target: str, branch: str) -> _BackportResult:
    """Cherry-pick the pull request onto `target`, push the result as `branch`, and open a pull request for it."""
    clone = context.clone
    if clone.head_tree.try_run("check-ref-format", f"refs/heads/{branch}") is None:  # a label can hold any text
        return _BackportResult("no-branch")
    existing = _find_pull_request(context, branch)
    if existing:
        return _BackportResult("opened", number=existing.number, url=existing.html_url)
    target_branch = context.api.get_or_none(Branch, f"branches/{quote(target)}")
    if target_branch is None:
        return _BackportResult("no-branch")

    target_sha = target_branch.commit.sha
    merged_sha = context.pull_request.merge_commit_sha or context.head_sha
    clone.fetch(target_sha, merged_sha)
    arguments = _cherry_pick_arguments(context, merged_sha)
    picks = " ".join(arguments)
    conflicting_files = _cherry_pick(context, target_sha, arguments)
    if conflicting_files:
        return _BackportResult("conflict", files=conflicting_files, picks=picks)
    if not clone.run_online("diff-tree", target_sha, "HEAD"):
        return _BackportResult("present")
    if context.bot_login == ACTIONS_LOGIN:  # what this token pushes starts no workflow, so it would never be checked
        return _BackportResult("no-app", picks=picks)

    try:
        _push_and_open_pull_request(context, target, branch)
    except GitHubError as error:
        return _BackportResult("failed", said=error.cause, picks=picks)
    opened = _find_pull_request(context, branch)
    if opened is None:  # as in a dry run
        return _BackportResult("opened", number="?", url="")
    return _BackportResult("opened", number=opened.number, url=opened.html_url)


def _find_pull_request(context: PullRequestContext, branch: str) -> PullRequestPayload | None:
    """Return the open or closed pull request that was made from a branch of this repository."""
    owner = context.api.repository.partition("/")[0]
    return next(context.api.paginate(PullRequestPayload, "pulls", state="all", head=f"{owner}:{branch}"), None)


def _cherry_pick_arguments(context: PullRequestContext, merged_sha: str) -> list[str]:
    """Return the arguments with which `git cherry-pick` selects what the pull request added to its base branch.

    They depend on how it was merged, which GitHub does not record. `merged_sha` is the last commit that was added.
    """
    repository = context.clone.head_tree
    is_merge_commit = repository.resolve_commit(f"{merged_sha}^2") is not None
    if is_merge_commit:
        return ["-m", "1", merged_sha]

    # After a rebase, the base branch ends with commits that have the same messages as the pull request's commits.
    commits = context.api.paginate(Commit, f"pulls/{context.pull_request.number}/commits")
    messages = [commit.commit.message.strip() for commit in commits if len(commit.parents) == 1]
    git_log = repository.run("log", "-z", "--first-parent", "--reverse", f"-{len(messages)}", "--format=%B", merged_sha)
    merged_messages = [message.strip() for message in git_log.decode(errors="replace").split("\0")[:-1]]
    if len(messages) > 1 and merged_messages == messages:
        return [f"{merged_sha}~{len(messages)}..{merged_sha}"]
    return [merged_sha]  # it was squashed, or had only one commit


def _cherry_pick(context: PullRequestContext, target_sha: str, arguments: list[str]) -> list[str]:
    """Cherry-pick onto a commit, and leave the result as the clone's HEAD. Return the files that conflict, if any."""
    clone = context.clone
    login = context.bot_login
    committer = ("-c", f"user.name={login}", "-c", f"user.email={login}@users.noreply.github.com")
    clone.run_online("checkout", "--quiet", "--force", "--detach", target_sha)
    try:
        clone.run_online(*committer, "cherry-pick", "-x", "--keep-redundant-commits", *arguments)
    except GitHubUnavailable:  # `run_online` raises this for any failure of git, including a conflict
        conflicting_files = clone.head_tree.list_paths("diff", "--name-only", "--diff-filter=U")
        clone.head_tree.try_run("cherry-pick", "--abort")
        if not conflicting_files:
            raise
        return conflicting_files
    return []


def _push_and_open_pull_request(context: PullRequestContext, target: str, branch: str) -> None:
    api = context.api
    if api.dry_run:
        log.info("Would push %s", branch)
    elif not api.get_or_none(Branch, f"branches/{quote(branch)}"):
        # An existing branch is from an earlier attempt or from a person, and is never overwritten.
        context.clone.run_online("push", "--quiet", "origin", f"HEAD:refs/heads/{branch}")

    request = {"title": _make_title(context), "body": _make_body(context, target), "head": branch, "base": target}
    api.write("POST", "pulls", request, was_applied=lambda: _find_pull_request(context, branch) is not None)


def _make_title(context: PullRequestContext) -> str:
    """Return the original's title in the form that the policy requires on a release branch."""
    original = context.pull_request
    title_policy = LintKeys.of(context.settings.policy).title
    if title_policy.style == "conventional":
        tag = ""  # such a title has to start with its type, as in `fix: ...`
        citation = f" (#{original.number})"
    else:
        tag = f"[{title_policy.cherry_pick_tag}]"
        citation = f"(#{original.number})"
    title = tag + _disable_mentions(original.title.removeprefix(tag))
    return title[: _MAX_TITLE_LENGTH - len(citation)] + citation


def _make_body(context: PullRequestContext, target: str) -> str:
    original = context.pull_request
    origin = context.settings.say("backport.origin", number=original.number, author=original.author, target=target)
    body = f"{origin}\n\n---\n\n{_disable_mentions(original.body or '')}"
    return body[:_MAX_BODY_LENGTH]


def _disable_mentions(markdown: str) -> str:
    """Keep a copy of a text from notifying the people that it mentions again. Code blocks notify nobody, and stay."""
    lines = []
    for line in parse_markdown(markdown).lines:
        if line.kind == "code":
            lines.append(line.raw)
        else:
            lines.append(_MENTION.sub("\\g<at_sign>\N{ZERO WIDTH SPACE}", line.raw))
    return "\n".join(lines)
