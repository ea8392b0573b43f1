"""Checks that a pull request's authors have accepted the project's terms for contributions.

The policy's `[agreement]` table can ask for a `Signed-off-by` line in each commit, and for each author to be listed in
a signers file, which names everyone who has signed the contributor agreement.
"""

import re
from collections.abc import Iterator, Sequence

from checks.bot.github import payloads
from checks.bot.policy import BotKeys
from checks.bot.pull_request_context import PullRequestContext
from checks.core.change import Commit
from checks.core.files import read_text
from checks.core.messages import NameList
from checks.core.observation import Observation
from checks.core.paths import join_paths

_MAX_PEOPLE_SHOWN = 10
_BOT_EMAIL_SUFFIX = "[bot]@users.noreply.github.com"
# Matches `Signed-off-by: Test <test@example.com>`.
_SIGN_OFF = re.compile(r"^Signed-off-by:.*<(?P<email>.+)>", re.IGNORECASE | re.MULTILINE)
# Matches `test@example.com`. The length limit keeps the search fast on a very long line.
_EMAIL = re.compile(r"[\w.+-]{1,99}@[\w-]+(?:\.[\w-]+)+")
# Matches the start of `octocat`, `- @octocat (2026-01-02)` and `octocat,2026-01-02`, but not a sentence.
_LEADING_LOGIN = re.compile(r"[\s*-]*@?(?P<login>[\w-]+)\s*(?:$|[,;(<\t])")


def check_agreement(context: PullRequestContext) -> Iterator[Observation]:
    agreement = BotKeys.of(context.settings.policy).agreement
    change = context.run_context.change

    if agreement.dco:
        short_shas = [commit.sha[:7] for commit in commits_without_sign_off(change.commits)]
        if short_shas:
            facts = {"commits": NameList(short_shas), "base": (change.merge_base or "")[:7]}
            yield Observation("agreement-signoff", facts)

    if agreement.signers:
        people = _authors_who_have_not_signed(context, _read_signers(context, agreement.signers))
        if people:
            facts = {"people": NameList(people, _MAX_PEOPLE_SHOWN), "file": agreement.signers}
            yield Observation("agreement-unsigned", facts)


def commits_without_sign_off(commits: Sequence[Commit]) -> list[Commit]:
    """Return the commits that have no `Signed-off-by` line with their author's e-mail address. Bots need none."""
    without_sign_off = []
    for commit in commits:
        signed_off_by = {sign_off["email"].lower() for sign_off in _SIGN_OFF.finditer(commit.body)}
        if commit.email.lower() not in signed_off_by and not commit.email.endswith(_BOT_EMAIL_SUFFIX):
            without_sign_off.append(commit)
    return without_sign_off


def _read_signers(context: PullRequestContext, path: str) -> set[str]:
    """Return the logins and e-mail addresses in the signers file, in lower case."""
    signers = _parse_signers(read_text(context.settings.top / path, "the signers file"))
    # A newcomer can sign in their first pull request. That is safe, because a maintainer has to approve any change to
    # the signers file.
    if join_paths("", path) in context.run_context.change.paths:
        signers |= _parse_signers(read_text(context.run_context.project.top / path, "the signers file"))
    return signers


def _parse_signers(text: str) -> set[str]:
    """A line may start with a login, and every e-mail address on it counts too. `#` starts a comment."""
    signers = set()
    for line in text.lower().splitlines():
        entry = line.partition("#")[0]
        signers.update(_EMAIL.findall(entry))
        leading_login = _LEADING_LOGIN.match(entry)
        if leading_login:
            signers.add(leading_login["login"])
    return signers


def _authors_who_have_not_signed(context: PullRequestContext, signers: set[str]) -> list[str]:
    """Return each such author's login, or their e-mail address if GitHub knows of no account for it."""
    unsigned = []
    # Anyone can commit under any e-mail address, so the account that opened the pull request has to sign as well.
    if context.pull_request.author.lower() not in signers:
        unsigned.append(context.pull_request.author)

    logins = _logins_by_email(context)
    for commit in context.run_context.change.commits:
        name = logins.get(commit.email, commit.email)
        has_signed = name.lower() in signers or commit.email.lower() in signers
        if not has_signed and name not in unsigned:
            unsigned.append(name)
    return [name for name in unsigned if not name.endswith(payloads.BOT_LOGIN_SUFFIX)]


def _logins_by_email(context: PullRequestContext) -> dict[str, str]:
    """Return the accounts that GitHub has matched to the authors of the pull request's commits."""
    logins = {}
    for commit in context.api.paginate(payloads.Commit, f"pulls/{context.pull_request.number}/commits"):
        git_author = commit.commit.author
        if git_author and commit.author and commit.author.login:
            logins[git_author.email] = commit.author.login
    return logins
