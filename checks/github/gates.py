"""Asks GitHub what the gates need to know: who approved, who wrote the commits, and whether an original is merged."""

import configparser
import posixpath
import tomllib
from collections.abc import Iterator

from checks.github.payloads import Commit, Pull, Review
from checks.github.visit import Visit
from checks.model.change import ChangedFile, PullRequest
from checks.model.finding import Observation
from checks.model.paths import PathSet, join
from checks.rules import gates
from checks.rules.title import cited_originals
from checks.sources.policy_file import POLICY_FILE
from checks.sources.text import read_text

_MOST_CITATIONS = 10
_ALWAYS_GUARDED = ("/.github/workflows/", "/.github/actions/", "/action.y*ml", ".coveragerc*", POLICY_FILE)


def review_gates(visit: Visit, pr: PullRequest) -> Iterator[Observation]:
    yield from _originals(visit, pr)
    yield from _approvals(visit)
    yield from _agreement(visit)


def _originals(visit: Visit, pr: PullRequest) -> Iterator[Observation]:
    """A title may cite an issue beside its originals, but not instead of them."""
    numbers = cited_originals(pr, visit.settings.policy.title)[:_MOST_CITATIONS]
    pulls = [pull for number in numbers if (pull := visit.api.find(Pull, f"pulls/{number}"))]
    yield from (Observation("title-original", {"number": pull.number}) for pull in pulls if not pull.merged_at)
    if numbers and not pulls:
        yield Observation("title-original", {"number": numbers[0]}, "absent")


def _approvals(visit: Visit) -> Iterator[Observation]:
    work, pull = visit.work, visit.pull
    policy, say = work.settings.policy, work.settings.say
    demands, guarded = gates.demanded(work.change, policy.approvals, work.project.root), _guarded(visit)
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


def _guarded(visit: Visit) -> list[str]:
    """The changed files that have a say in how pull requests are checked."""
    work = visit.work
    policy = work.settings.policy
    named = (policy.templates, policy.agreement.signers)
    fixed = PathSet([*_ALWAYS_GUARDED, *("/" + join("", path) for path in named if path)])
    chosen = PathSet(policy.bot.guarded, work.project.root)
    return [
        file.path
        for file in work.change.files
        if any(path in fixed or path in chosen for path in (file.path, file.old_path) if path)
        or _changes_settings(visit, file)
    ]


def _changes_settings(visit: Visit, file: ChangedFile) -> bool:
    """Ours or coverage.py's, in a file that many tools share."""
    names = map(posixpath.basename, (file.path, file.old_path or ""))
    if not (read := next(filter(None, map(_SHARED_FILES.get, names)), None)):
        return False
    work = visit.work
    old = work.repository.blobs([file.old_blob])[0].decode("utf-8-sig", "replace") if file.old_blob else ""
    try:
        before, after = read(old), read(work.project.source(file.path))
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


def _agreement(visit: Visit) -> Iterator[Observation]:
    work, pull = visit.work, visit.pull
    agreement, say, commits = work.settings.policy.agreement, work.settings.say, work.change.commits
    if agreement.dco and (lacking := gates.not_signed_off(commits)):
        facts = {
            "commits": say.some([commit.sha[:7] for commit in lacking]),
            "base": (work.change.merge_base or "")[:7],
        }
        yield Observation("agreement-signoff", facts)
    if agreement.signers:
        # The head's copy counts too, so that one can sign in one's first pull request: changing it is guarded.
        trees = [work.settings.top, *([work.project.top] if join("", agreement.signers) in work.change.paths else [])]
        signed = gates.signers("\n".join(read_text(top / agreement.signers, "the signers") for top in trees))
        logins = {
            each.commit.author.email: each.author.login
            for each in visit.api.pages(Commit, f"pulls/{pull.number}/commits")
            if each.commit.author and each.author and each.author.login
        }
        if people := gates.unsigned(pull.login, commits, logins, signed):
            yield Observation("agreement-unsigned", {"people": say.some(people, 10), "file": agreement.signers})
