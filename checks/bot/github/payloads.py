"""The parts of GitHub's replies that we read."""

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from checks.core.change import PullRequest

Sha = Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]


def pull_request_text(title: str, body: str | None, target: str, login: str) -> PullRequest:
    """A bot, such as Dependabot, cannot fill in a template, so it has no description to judge."""
    return PullRequest(title, None if login.endswith("[bot]") else body or "", target)


class Payload(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class User(Payload):
    login: str = ""  # an author whom GitHub cannot match to an account may be an empty object


class Authored(Payload):
    id: int
    user: User | None = None  # a deleted account has none

    @property
    def login(self) -> str:
        return self.user.login if self.user else ""


class Identified(Payload):
    id: int


class Repo(Identified):
    full_name: str
    html_url: str
    clone_url: str


class Side(Payload):
    ref: str
    sha: Sha
    repo: Repo | None  # a deleted fork has none


class BaseSide(Side):
    repo: Repo


class Label(Payload):
    name: str


class PullRequestPayload(Authored):
    number: int
    state: str
    title: str
    body: str | None
    html_url: str
    author_association: str
    labels: list[Label]
    head: Side
    base: BaseSide
    merged_at: datetime | None
    merge_commit_sha: Sha | None = None
    mergeable: bool | None = None  # unknown in a list, and while GitHub works it out

    @property
    def text(self) -> PullRequest:
        return pull_request_text(self.title, self.body, self.base.ref, self.login)

    @property
    def checked(self) -> tuple[object, ...]:
        """All of it that a report depends on."""
        return self.state, self.title, self.body, self.head.sha, self.base.ref


class Reactions(Payload):
    total_count: int = 0


class Comment(Authored):
    body: str = ""
    reactions: Reactions = Reactions()


class Review(Authored):
    state: str
    commit_id: str | None


class ChangedFile(Payload):
    filename: str
    patch: str = ""


class GitAuthor(Payload):
    email: str = ""


class GitCommit(Payload):
    message: str
    author: GitAuthor | None


class Tip(Payload):
    sha: Sha


class Commit(Payload):
    parents: list[Tip]
    commit: GitCommit
    author: User | None


class RequiredCheck(Payload):
    context: str
    app_id: int | None = None
    integration_id: int | None = None  # a ruleset's name for the same thing


class RequiredChecks(Payload):
    enforcement_level: str = ""
    contexts: list[str] = []
    checks: list[RequiredCheck] = []


class Protection(Payload):
    required_status_checks: RequiredChecks = RequiredChecks()


class Branch(Payload):
    commit: Tip
    protection: Protection = Protection()


class RuleParameters(Payload):
    required_status_checks: list[RequiredCheck] = []


class Rule(Payload):
    parameters: RuleParameters = RuleParameters()


class Output(Payload):
    title: str | None = None


class CheckRun(Identified):
    name: str
    status: str
    conclusion: str | None
    started_at: datetime | None
    completed_at: datetime | None
    html_url: str | None
    external_id: str | None
    check_suite: Identified | None
    app: Identified | None
    output: Output


class CommitStatus(Identified):
    context: str
    state: str
    description: str | None
    target_url: str | None
    created_at: datetime
    creator: User | None


class Run(Identified):
    name: str | None = None
    path: str
    event: str
    status: str | None
    conclusion: str | None
    html_url: str
    head_sha: Sha
    head_branch: str | None
    head_repository: Identified | None
    check_suite_id: int | None = None
    run_attempt: int = 1

    @property
    def awaits_approval(self) -> bool:
        return "action_required" in (self.status, self.conclusion)


class Artifact(Identified):
    name: str
    expired: bool
    size_in_bytes: int


class Permission(Payload):
    permission: str


class App(Payload):
    slug: str


class Installation(Identified):
    suspended_at: datetime | None = None
