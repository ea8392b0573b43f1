"""Models of GitHub's REST responses. Each has only the fields that the bot reads, under GitHub's own names."""

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from checks.core.change import PullRequest
from checks.core.workflow_names import IDLE_RUN_NAME, TESTS_WORKFLOW

BOT_LOGIN_SUFFIX = "[bot]"
"""The end of the login of every GitHub App, including GitHub Actions and Dependabot."""

Sha = Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]  # validated because it becomes an argument of git


def pull_request_text(title: str, body: str | None, base_branch: str, author: str) -> PullRequest:
    """Return the parts of a pull request that the `lint` step checks."""
    if author.endswith(BOT_LOGIN_SUFFIX):
        # A bot such as Dependabot cannot fill in the description's template, so its description is not checked.
        return PullRequest(title, None, base_branch)
    return PullRequest(title, body or "", base_branch)


class Payload(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Resource(Payload):
    """Anything that has an ID. Among resources of one type, a later one has a larger ID."""

    id: int


# Accounts and repositories.


class User(Payload):
    login: str = ""  # GitHub may send an empty object for a commit's author whom it cannot match to an account


class AuthoredResource(Resource):
    """Something that a user created, such as a comment or a reaction."""

    user: User | None = None  # None if the account was deleted

    @property
    def author(self) -> str:
        """The user's login, or an empty string if the account was deleted."""
        return self.user.login if self.user else ""


class CollaboratorPermission(Payload):
    permission: str


class App(Payload):
    slug: str


class Installation(Resource):
    created_at: datetime | None = None
    suspended_at: datetime | None = None


class Repo(Resource):
    full_name: str
    html_url: str
    clone_url: str
    default_branch: str
    private: bool = False


# Pull requests.


class PullRequestHead(Payload):
    ref: str
    sha: Sha
    repo: Repo | None  # None if the fork was deleted


class PullRequestBase(PullRequestHead):
    repo: Repo


class Label(Payload):
    name: str


class PullRequestPayload(AuthoredResource):
    number: int
    state: str
    title: str
    body: str | None
    html_url: str
    author_association: str
    labels: list[Label]
    head: PullRequestHead
    base: PullRequestBase
    updated_at: datetime
    merged_at: datetime | None
    merge_commit_sha: Sha | None = None
    mergeable: bool | None = None  # None in a list of pull requests, and while GitHub is still computing it

    @property
    def text(self) -> PullRequest:
        return pull_request_text(self.title, self.body, self.base.ref, self.author)

    def has_changed_since(self, earlier: "PullRequestPayload") -> bool:
        """Return whether anything that a report depends on differs from an earlier response."""
        return (
            self.state != earlier.state
            or self.title != earlier.title
            or self.body != earlier.body
            or self.head.sha != earlier.head.sha
            or self.base.ref != earlier.base.ref
        )


class PullRequestFile(Payload):
    filename: str
    patch: str = ""  # GitHub leaves it out for a binary file and for a large diff


class ReactionSummary(Payload):
    total_count: int = 0


class Comment(AuthoredResource):
    body: str = ""
    reactions: ReactionSummary = ReactionSummary()
    in_reply_to_id: int | None = None  # only an inline comment can be a reply


class IssueComment(Comment):
    """A comment from the list of all those in a repository."""

    issue_url: str
    updated_at: datetime

    @property
    def number(self) -> int:
        return int(self.issue_url.rpartition("/")[2])


class Review(AuthoredResource):
    state: str
    commit_id: str | None


# Commits.


class GitAuthor(Payload):
    email: str = ""


class GitCommit(Payload):
    message: str
    author: GitAuthor | None


class CommitReference(Payload):
    sha: Sha


class GitReference(Payload):
    object: CommitReference


class Commit(Payload):
    parents: list[CommitReference]
    commit: GitCommit
    author: User | None  # the account that GitHub matched to the e-mail address in `commit.author`


# Branches, and the status checks that they require.


class RequiredStatusCheck(Payload):
    context: str  # the name of the check run or commit status
    app_id: int | None = None  # the App that has to report it
    integration_id: int | None = None  # what rulesets call `app_id`


class RequiredStatusChecks(Payload):
    enforcement_level: str = ""
    contexts: list[str] = []  # the older form of `checks`, which has only the names
    checks: list[RequiredStatusCheck] = []


class BranchProtection(Payload):
    required_status_checks: RequiredStatusChecks = RequiredStatusChecks()


class Branch(Payload):
    commit: CommitReference
    protection: BranchProtection = BranchProtection()


class RulesetRuleParameters(Payload):
    required_status_checks: list[RequiredStatusCheck] = []


class RulesetRule(Payload):
    parameters: RulesetRuleParameters = RulesetRuleParameters()


# CI.


class CheckRunOutput(Payload):
    title: str | None = None


class CheckRun(Resource):
    name: str
    status: str
    conclusion: str | None
    started_at: datetime | None
    completed_at: datetime | None
    html_url: str | None
    external_id: str | None  # any text that the creator of the check run chose
    check_suite: Resource | None
    app: Resource | None
    output: CheckRunOutput


class CommitStatus(Resource):
    context: str  # its name
    state: str
    description: str | None
    target_url: str | None
    created_at: datetime
    creator: User | None


class Workflow(Resource):
    state: str
    created_at: datetime


class WorkflowRun(Resource):
    name: str | None = None
    path: str  # such as `.github/workflows/ci.yml`, which may be followed by `@REF`
    event: str
    status: str | None
    conclusion: str | None
    html_url: str
    head_sha: Sha
    head_branch: str | None
    head_repository: Resource | None
    check_suite_id: int | None = None
    display_title: str = ""
    run_attempt: int = 1
    updated_at: datetime

    @property
    def workflow_file(self) -> str:
        """The name of the workflow's file, such as `ci.yml`."""
        path_without_ref = self.path.partition("@")[0]
        return path_without_ref.rpartition("/")[2]

    @property
    def is_idle(self) -> bool:
        """Whether this is a run of the tests workflow that tests nothing, and so replaces no earlier run."""
        is_for_edit = self.display_title == IDLE_RUN_NAME or self.conclusion == "skipped"
        return self.workflow_file == TESTS_WORKFLOW and is_for_edit

    @property
    def is_completed(self) -> bool:
        return self.status == "completed"

    @property
    def awaits_approval(self) -> bool:
        """Whether the run is of a fork, and cannot start until a maintainer approves it."""
        return "action_required" in (self.status, self.conclusion)


class WorkflowJob(Resource):
    name: str
    conclusion: str | None


class Artifact(Resource):
    name: str
    expired: bool
    size_in_bytes: int
