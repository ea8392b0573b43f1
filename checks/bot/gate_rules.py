"""What a pull request needs from people: approvals, and its authors' agreement."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from checks.bot.policy import Approval
from checks.core.change import Change, ChangedFile, Commit
from checks.core.messages import MessageCatalog
from checks.core.observation import Observation
from checks.core.paths import PathSet

_SIGN_OFF = re.compile(r"^Signed-off-by:.*<(.+)>", re.IGNORECASE | re.MULTILINE)


def demanded(change: Change, approvals: Sequence[Approval], root: str) -> list[tuple[Approval, str, int | None]]:
    """Each rule that the change triggers, with the first place that does."""
    places = ((rule, next(_places(change.files, rule, root), None)) for rule in approvals)
    return [(rule, *place) for rule, place in places if place]


def _places(files: Sequence[ChangedFile], rule: Approval, root: str) -> Iterator[tuple[str, int | None]]:
    paths = PathSet(rule.paths, root)
    for file in files:
        if not rule.paths or file.path in paths or (file.old_path and file.old_path in paths):
            if rule.added is None:
                yield file.path, None
            else:
                yield from ((file.path, line) for line, text in file.added_lines.items() if re.search(rule.added, text))


def review_approvals(
    demands: Sequence[tuple[Approval, str, int | None]], approvers: Collection[str], say: MessageCatalog
) -> Iterator[Observation]:
    """`approvers` have approved the current head."""
    for rule, path, line in demands:
        if set(map(str.lower, rule.reviewers)).isdisjoint(map(str.lower, approvers)):
            facts = {"name": rule.name, "reviewers": say.some(rule.reviewers, 10)}
            yield Observation("approval-required", facts, path=path, line=line)


def signers(text: str) -> set[str]:
    """A line's first word is a login, and any address on it counts too. `#` starts a comment."""
    lines = [line.partition("#")[0].lower() for line in text.splitlines()]
    addresses = {address for line in lines for address in re.findall(r"[\w.+-]{1,99}@[\w-]+(?:\.[\w-]+)+", line)}
    return addresses | {match[1] for line in lines if (match := re.match(r"[\s*-]*@?([\w-]+)\s*(?:$|[,;(<\t])", line))}


def unsigned(author: str, commits: Sequence[Commit], logins: Mapping[str, str], signed: Collection[str]) -> list[str]:
    """`logins` are GitHub's, by address. Anyone can commit under any address, so the change's `author` signs too."""
    people = [(author, author), *((logins.get(commit.email, commit.email), commit.email) for commit in commits)]
    lacking = (name for name, address in people if name.lower() not in signed and address.lower() not in signed)
    return [name for name in dict.fromkeys(lacking) if not name.endswith("[bot]")]


def not_signed_off(commits: Sequence[Commit]) -> list[Commit]:
    by_people = (commit for commit in commits if not commit.email.endswith("[bot]@users.noreply.github.com"))
    return [commit for commit in by_people if commit.email.lower() not in _SIGN_OFF.findall(commit.body.lower())]
