"""Asks GitHub what the gates need to know: who approved, who wrote the commits, and whether an original is merged."""

import configparser
import posixpath
import tomllib
from collections.abc import Iterator

from checks.bot import gate_rules as gates
from checks.bot.github.payloads import Commit, PullRequestPayload, Review
from checks.bot.policy import BotKeys
from checks.bot.pull_request_context import PullRequestContext
from checks.core.change import ChangedFile, PullRequest
from checks.core.files import read_text
from checks.core.observation import Observation
from checks.core.paths import PathSet, join_paths
from checks.core.policy import POLICY_FILE
from checks.steps.lint.policy import LintKeys
from checks.steps.lint.title import cited_originals

_MOST_CITATIONS = 10
_ALWAYS_GUARDED = ("/.github/workflows/", "/.github/actions/", "/action.y*ml", ".coveragerc*", POLICY_FILE)


def review_gates(visit: PullRequestContext, pr: PullRequest) -> Iterator[Observation]:
    yield from _originals(visit, pr)
    yield from _approvals(visit)
    yield from _agreement(visit)


def _originals(visit: PullRequestContext, pr: PullRequest) -> Iterator[Observation]:
    """A title may cite an issue beside its originals, but not instead of them."""
    numbers = cited_originals(pr, LintKeys.of(visit.settings.policy).title)[:_MOST_CITATIONS]
    pulls = [pull for number in numbers if (pull := visit.api.find(PullRequestPayload, f"pulls/{number}"))]
    yield from (Observation("title-original", {"number": pull.number}) for pull in pulls if not pull.merged_at)
    if numbers and not pulls:
        yield Observation("title-original", {"number": numbers[0]}, "absent")


def _approvals(visit: PullRequestContext) -> Iterator[Observation]:
    context, pull = visit.run_context, visit.pull
    policy, say = BotKeys.of(context.policy), context.settings.say
    demands, guarded = gates.demanded(context.change, policy.approvals, context.project.root), _guarded(visit)
    if not demands and not guarded:
        return
    # A person's last approval, request for changes or dismissal stands; a mere comment changes nothing.
    reviews = visit.api.pages(Review, f"pulls/{pull.number}/reviews")
    last = {review.login: review for review in reviews if review.state not in ("COMMENTED", "PENDING")}
    approvers = [name for name, its in last.items() if its.state == "APPROVED" and its.commit_id == pull.head.sha]
    if policy.bot.self_approval and pull.head.repo == pull.base.repo:  # others may be able to push to a fork
        approvers.append(pull.login)
    yield from gates.review_approvals(demands, approvers, say)
    if guarded and not any(map(visit.is_maintainer, approvers)):
        yield Observation("approval-guarded", {"paths": say.some(guarded), "count": len(guarded)})


def _guarded(visit: PullRequestContext) -> list[str]:
    """The changed files that have a say in how pull requests are checked."""
    context = visit.run_context
    policy = BotKeys.of(context.policy)
    named = (context.policy.templates, policy.agreement.signers)
    fixed = PathSet([*_ALWAYS_GUARDED, *("/" + join_paths("", path) for path in named if path)])
    chosen = PathSet(policy.bot.guarded, context.project.root)
    return [
        file.path
        for file in context.change.files
        if any(path in fixed or path in chosen for path in (file.path, file.old_path) if path)
        or _changes_settings(visit, file)
    ]


def _changes_settings(visit: PullRequestContext, file: ChangedFile) -> bool:
    """Ours or coverage.py's, in a file that many tools share."""
    names = map(posixpath.basename, (file.path, file.old_path or ""))
    if not (read := next(filter(None, map(_SHARED_FILES.get, names)), None)):
        return False
    context = visit.run_context
    old = context.repository.read_blobs([file.old_blob])[0].decode("utf-8-sig", "replace") if file.old_blob else ""
    try:
        before, after = read(old), read(context.project.source(file.path))
    except (tomllib.TOMLDecodeError, configparser.Error, RecursionError):
        return True
    return bool(before != after or (file.old_path and before))


def _in_toml(text: str) -> dict[str, object]:
    tools = tomllib.loads(text).get("tool")
    return {name: tools[name] for name in ("checks", "coverage") if isinstance(tools, dict) and name in tools}


def _in_ini(text: str) -> dict[str, object]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    return {name: dict(section) for name, section in parser.items() if name.startswith("coverage:")}


_SHARED_FILES = {"pyproject.toml": _in_toml, "setup.cfg": _in_ini, "tox.ini": _in_ini}


def _agreement(visit: PullRequestContext) -> Iterator[Observation]:
    context, pull = visit.run_context, visit.pull
    agreement, say, commits = BotKeys.of(context.policy).agreement, context.settings.say, context.change.commits
    if agreement.dco and (lacking := gates.not_signed_off(commits)):
        facts = {
            "commits": say.some([commit.sha[:7] for commit in lacking]),
            "base": (context.change.merge_base or "")[:7],
        }
        yield Observation("agreement-signoff", facts)
    if agreement.signers:
        # The head's copy counts too, so that one can sign in one's first pull request: changing it is guarded.
        trees = [
            context.settings.top,
            *([context.project.top] if join_paths("", agreement.signers) in context.change.paths else []),
        ]
        signed = gates.signers("\n".join(read_text(top / agreement.signers, "the signers") for top in trees))
        logins = {
            each.commit.author.email: each.author.login
            for each in visit.api.pages(Commit, f"pulls/{pull.number}/commits")
            if each.commit.author and each.author and each.author.login
        }
        if people := gates.unsigned(pull.login, commits, logins, signed):
            yield Observation("agreement-unsigned", {"people": say.some(people, 10), "file": agreement.signers})
