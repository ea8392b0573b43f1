"""The policy's `[bot]`, `[agreement]` and `[[approvals]]` tables."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from checks.core.policy_types import ONE_OR_MANY, Folder, Heading, Patterns, PolicyKeys, PolicyTable, Regex


def _validate_login(name: str) -> str:
    if not re.fullmatch(r"@?[\w.-]+(\[bot\])?", name):
        raise ValueError("it must be one person's GitHub login; teams are not supported")
    return name.removeprefix("@")


Login = Annotated[str, AfterValidator(_validate_login)]


class Approval(PolicyTable):
    name: Heading
    reviewers: Annotated[tuple[Login, ...], ONE_OR_MANY, Field(min_length=1)]
    paths: Patterns = ()
    added: Regex | None = None

    @model_validator(mode="after")
    def _has_trigger(self) -> Self:
        if not self.paths and not self.added:
            raise ValueError("it needs `paths`, `added` or both")
        return self


class Agreement(PolicyTable):
    signers: Folder | None = None
    dco: bool = False


class Bot(PolicyTable):
    guarded: Patterns = ()
    self_approval: bool = False
    labels: bool = True
    inline: bool = True


class BotKeys(PolicyKeys):
    approvals: tuple[Approval, ...] = ()
    agreement: Agreement = Field(default_factory=Agreement)
    bot: Bot = Field(default_factory=Bot)
