"""Opens a backport for each `cherry-pick: BRANCH` label on a merged pull request, or says why it cannot."""

import re
from collections.abc import Mapping
from urllib.parse import quote

from checks.bot.github.client import GitHubRefused, GitHubUnavailable, log
from checks.bot.github.payloads import Branch, Commit, PullRequestPayload
from checks.bot.pull_request_context import PullRequestContext
from checks.core.hashing import short_hash
from checks.core.markdown_document import parse_markdown
from checks.core.workflow_names import ACTIONS_LOGIN, BACKPORT_LABEL_PREFIX
from checks.report import comments as render
from checks.steps.lint.policy import LintKeys

_MENTION = re.compile(r"(?<![^\W_])(?:@|&(?:#0*64|#x0*40|commat);)", re.IGNORECASE)
_LONGEST_TITLE, _LONGEST_BODY = 256, 65_536


def backport_targets(pull: PullRequestPayload) -> list[str]:
    names = (
        label.name for label in pull.labels if pull.merged_at and label.name.lower().startswith(BACKPORT_LABEL_PREFIX)
    )
    targets = (name[len(BACKPORT_LABEL_PREFIX) :].strip() for name in names)
    return [target for target in targets if target and target != pull.base.ref]


def backport(pr: PullRequestContext) -> None:
    for target in backport_targets(pr.pull):
        branch = f"cherry-pick/{pr.pull.number}/{target}"
        facts = {"target": target, "branch": branch, **_attempt(pr, target, branch)}
        pr.comments.say(f"backport-{short_hash(target)}", render.reply(pr.settings.templates, "backport", **facts))


def _attempt(pr: PullRequestContext, target: str, branch: str) -> Mapping[str, object]:
    api, mirror, pull = pr.api, pr.mirror, pr.pull
    style = LintKeys.of(pr.settings.policy).title
    tag = "" if style.style == "conventional" else f"[{style.cherry_pick_tag}]"  # there the type has to come first

    def opened() -> PullRequestPayload | None:
        return next(
            api.pages(PullRequestPayload, "pulls", state="all", head=f"{api.repository.partition('/')[0]}:{branch}"),
            None,
        )

    valid = mirror.head.try_run("check-ref-format", f"refs/heads/{branch}") is not None
    if valid and (existing := opened()):
        return {"outcome": "opened", "url": existing.html_url, "number": existing.number}
    if not valid or not (tip := api.find(Branch, f"branches/{quote(target)}")):
        return {"outcome": "no-branch"}
    mirror.fetch(tip.commit.sha, pull.merge_commit_sha or pull.head.sha)
    picks = _picks(pr)
    by_hand = {"picks": " ".join(picks)}
    if conflicts := _cherry_pick(pr, tip.commit.sha, picks):
        return {"outcome": "conflict", "files": conflicts, **by_hand}
    if not mirror.git("diff-tree", tip.commit.sha, "HEAD"):
        return {"outcome": "present"}
    if pr.login == ACTIONS_LOGIN:  # its pushes start no workflow, so the backport could never be checked
        return {"outcome": "no-app", **by_hand}
    citation = f"(#{pull.number})" if tag else f" (#{pull.number})"
    title = (tag + _unmentioned(pull.title.removeprefix(tag)))[: _LONGEST_TITLE - len(citation)] + citation
    origin = pr.settings.say("backport.origin", number=pull.number, author=pull.login, target=target)
    body = f"{origin}\n\n---\n\n{_unmentioned(pull.body or '')}"[:_LONGEST_BODY]
    try:
        if api.dry_run:
            log.info("Would push %s", branch)
        elif not api.find(Branch, f"branches/{quote(branch)}"):  # one from an earlier try, or a person's, is kept
            mirror.git("push", "--quiet", "origin", f"HEAD:refs/heads/{branch}")
        api.write(
            "POST", "pulls", {"title": title, "body": body, "head": branch, "base": target}, lambda: bool(opened())
        )
    except (GitHubRefused, GitHubUnavailable) as error:
        return {"outcome": "failed", "said": error.cause, **by_hand}
    made = opened()
    return {"outcome": "opened", "url": made.html_url if made else None, "number": made.number if made else "?"}


def _unmentioned(text: str) -> str:
    """Those whom the original mentions have been told once. Code is left as it is: it mentions nobody."""
    lines = parse_markdown(text).lines
    return "\n".join(line.raw if line.kind == "code" else _MENTION.sub("\\g<0>\u200b", line.raw) for line in lines)


def _picks(pr: PullRequestContext) -> list[str]:
    """The arguments that pick what was merged, by merge commit, squash or rebase."""
    git, merged = pr.mirror.head, pr.pull.merge_commit_sha or pr.pull.head.sha
    if git.resolve_commit(f"{merged}^2"):
        return ["-m", "1", merged]
    commits = pr.api.pages(Commit, f"pulls/{pr.pull.number}/commits")
    own = [commit.commit.message.strip() for commit in commits if len(commit.parents) == 1]
    landed = git.run("log", "-z", "--first-parent", "--reverse", f"-{len(own)}", "--format=%B", merged)
    rebased = len(own) > 1 and [text.strip() for text in landed.decode(errors="replace").split("\0")[:-1]] == own
    return [f"{merged}~{len(own)}..{merged}" if rebased else merged]


def _cherry_pick(pr: PullRequestContext, onto: str, picks: list[str]) -> list[str]:
    """Returns the files that conflict."""
    mirror = pr.mirror
    mirror.git("checkout", "--quiet", "--force", "--detach", onto)
    who = ("-c", f"user.name={pr.login}", "-c", f"user.email={pr.login}@users.noreply.github.com")
    try:
        mirror.git(*who, "cherry-pick", "-x", "--keep-redundant-commits", *picks)
    except GitHubUnavailable:
        conflicts = mirror.head.list_paths("diff", "--name-only", "--diff-filter=U")
        mirror.head.try_run("cherry-pick", "--abort")
        if not conflicts:
            raise
        return conflicts
    return []
