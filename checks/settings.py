"""The policy, messages and templates that apply to a command. `checks.config` loads them."""

from dataclasses import dataclass
from pathlib import Path

from checks.core.messages import MessageCatalog
from checks.core.policy import FoundPolicy, Policy
from checks.core.rule import RuleCatalog
from checks.git.repository import Repository
from checks.report.templates import Templates


@dataclass(frozen=True)
class Settings:
    start: Path
    """The folder in which the command was started."""
    top: Path
    """The top-level folder of the repository, or `start` outside a repository."""
    repository: Repository | None
    found_policy: FoundPolicy
    templates: Templates

    @property
    def policy(self) -> Policy:
        return self.found_policy.policy

    @property
    def rules(self) -> RuleCatalog:
        return self.templates.rules

    @property
    def say(self) -> MessageCatalog:
        return self.templates.say
