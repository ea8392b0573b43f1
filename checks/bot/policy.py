"""The policy's `[bot]`, `[agreement]` and `[[approvals]]` tables, which only the bot reads."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from checks.core.policy_types import ONE_OR_MANY, Folder, Heading, Patterns, PolicyKeys, PolicyTable, Regex

CODE_OWNERS = "CODEOWNERS"
"""As a reviewer, this stands for the owners of each changed file."""
# Matches `octocat`, `@octocat`, `dependabot[bot]` and the team `@acme/reviewers`.
_LOGIN = re.compile(r"@?(?P<login>\w[\w.-]*(?:\[bot\]|/\w[\w.-]*)?)")


def _validate_login(name: str) -> str:
    match = _LOGIN.fullmatch(name)
    if not match:
        raise ValueError("it must be a GitHub login, a team such as `@acme/reviewers`, or `CODEOWNERS`")
    return match["login"]


Login = Annotated[str, AfterValidator(_validate_login)]


class RequiredApproval(PolicyTable):
    """One `[[approvals]]` entry: a kind of change that one of the named reviewers has to approve."""

    name: Heading
    """What the finding calls this kind of change."""
    reviewers: Annotated[tuple[Login, ...], ONE_OR_MANY, Field(min_length=1)]
    paths: Patterns = ()
    """The entry applies to changes in these paths. If there are none, it applies to every path."""
    added: Regex | None = None
    """If this is set, the entry applies only when an added line matches it."""

    @model_validator(mode="after")
    def _require_paths_or_added(self) -> Self:
        if not self.paths and not self.added and CODE_OWNERS not in self.reviewers:
            raise ValueError("it needs `paths`, `added` or both")
        return self


class AgreementTable(PolicyTable):
    """What the authors of a pull request have to agree to."""

    signers: Folder | None = None
    """The path of a file that lists everyone who has signed the contributor agreement."""
    dco: bool = False
    """Whether each commit needs a `Signed-off-by` line, as the Developer Certificate of Origin asks."""


class BotTable(PolicyTable):
    guarded: Patterns = ()
    """Further paths whose changes need a maintainer's approval, besides those in `gates/guarded_files.py`."""
    self_approval: bool = False
    """Whether the author counts as having approved a pull request from a branch of the repository itself."""
    labels: bool = True
    """Whether the bot labels a pull request with the tags of the policy's `impact` table."""
    inline: bool = True
    """Whether the bot posts findings as review comments beside their lines."""


class BotKeys(PolicyKeys):
    approvals: tuple[RequiredApproval, ...] = ()
    agreement: AgreementTable = Field(default_factory=AgreementTable)
    bot: BotTable = Field(default_factory=BotTable)
