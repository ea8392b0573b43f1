"""The checks of `checks doctor`. Each yields advice for what is wrong, and nothing if all is well."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from http import HTTPStatus
from itertools import islice
from typing import Literal
from urllib.parse import quote

from checks.bot.ci.required_jobs import read_required_checks
from checks.bot.commit_context import CommitContext
from checks.bot.doctor import payloads
from checks.bot.gates.code_owners import read_code_owners
from checks.bot.gates.reviewers import read_team_members
from checks.bot.github.errors import GitHubRefused
from checks.bot.github.payloads import Branch, Repo, Workflow
from checks.bot.policy import CODE_OWNERS, BotKeys
from checks.bot.repo_session import RepoSession
from checks.bot.verify_results import missing_setup_files
from checks.core import workflow_names as names
from checks.core.change import PullRequest
from checks.core.messages import Message, NameList
from checks.steps.lint.policy import LintKeys

_USUAL_RELEASE_BRANCHES = ("release/*", "release-*", "releases/*", "stable/*", "maintenance/*")
_UNCERTAIN_ADVICE = ("doctor.no-runner", "doctor.selected-actions")  # the organisation's settings decide these
_MAX_RELEASE_BRANCHES = 20
_MAX_BRANCHES_READ = 2000


@dataclass(frozen=True)
class Diagnosis:
    topic: str
    status: Literal["good", "bad", "unknown"]
    advice: list[Message]


class Examination:
    def __init__(self, session: RepoSession) -> None:
        self._session = session
        self._api = session.api
        self._repository = self._api.get(Repo, "")
        self.default_branch = self._context_of(self._repository.default_branch)
        error = self.default_branch.loaded_settings.error
        if error:
            raise error
        settings = self.default_branch.settings
        self._policy = settings.policy
        self._has_bot_workflow = (settings.top / names.WORKFLOWS_FOLDER / names.BOT_WORKFLOW).is_file()
        self._teams = self._read_teams()  # later, the clone holds other branches

    def run(self) -> Iterator[Diagnosis]:
        topics: dict[str, Callable[[], Iterator[Message]]] = {
            "workflows": self._workflows,
            "required-check": self._required_check,
            "release-branches": self._release_branches,
            "permissions": self._permissions,
        }
        if self._runner_labels:
            topics |= {"fork-approval": self._fork_approval, "environment": self._environment, "runners": self._runners}
        if self._teams:
            topics["teams"] = self._readable_teams
        for topic, examine in topics.items():
            try:
                advice = list(examine())
            except GitHubRefused as error:
                if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                    raise
                yield Diagnosis(topic, "unknown", [Message("doctor.unknown", status=error.status)])
            else:
                is_certain = any(message.key not in _UNCERTAIN_ADVICE for message in advice)
                yield Diagnosis(topic, "bad" if is_certain else "unknown" if advice else "good", advice)

    def _workflows(self) -> Iterator[Message]:
        missing = missing_setup_files(self.default_branch)
        if missing:
            yield Message("doctor.no-files", branch=self.default_branch.base_ref, files=NameList(missing))
        folder = self.default_branch.settings.top / names.WORKFLOWS_FOLDER
        if self._has_bot_workflow and not (folder / names.SWEEP_WORKFLOW).is_file():
            yield Message("doctor.outdated")
        for file in names.GENERATED_WORKFLOWS:
            if (folder / file).is_file() and self._api.get(Workflow, f"actions/workflows/{file}").state != "active":
                yield Message("doctor.disabled", file=file)

    def _required_check(self) -> Iterator[Message]:
        for name in [self._repository.default_branch, *self._release_branch_names]:
            branch = self._api.get(Branch, f"branches/{quote(name)}")
            required = [check.context for check in read_required_checks(self._api, name, branch)]
            if names.REQUIRED_CHECK not in required:
                yield Message("doctor.not-required", branch=name, check=names.REQUIRED_CHECK)
            suite_jobs = [check for check in required if check.startswith(names.SUITE_JOB_PREFIX)]
            if suite_jobs:
                yield Message("doctor.suite-required", branch=name, jobs=NameList(suite_jobs))

    def _release_branches(self) -> Iterator[Message]:
        for name in self._release_branch_names:
            context = self._context_of(name)
            error = context.loaded_settings.error
            if error:
                yield Message(
                    "doctor.bad-policy", branch=name, cause=error.cause.replace(f"{context.settings.top}/", "")
                )
            elif missing := missing_setup_files(context):
                yield Message("doctor.no-files", branch=name, files=NameList(missing))

    def _permissions(self) -> Iterator[Message]:
        actions = self._api.get(payloads.ActionsPermissions, "actions/permissions")
        if not actions.enabled:
            yield Message("doctor.actions-off")
        elif actions.allowed_actions == "local_only":
            yield Message("doctor.local-actions")
        elif actions.allowed_actions == "selected":
            yield Message("doctor.selected-actions")
        token = self._api.get(payloads.WorkflowPermissions, "actions/permissions/workflow")
        if token.default_workflow_permissions != "read":
            yield Message("doctor.token-writes")

    def _fork_approval(self) -> Iterator[Message]:
        if self._repository.private:  # the setting exists only for public repositories
            return
        approval = self._api.get(payloads.ForkApproval, "actions/permissions/fork-pr-contributor-approval")
        if approval.approval_policy != "all_external_contributors":
            yield Message("doctor.forks-unapproved")

    def _environment(self) -> Iterator[Message]:
        environment = self._api.get_or_none(payloads.Environment, f"environments/{names.FORK_ENVIRONMENT}")
        if environment is None or all(rule.type != "required_reviewers" for rule in environment.protection_rules):
            yield Message("doctor.no-reviewers", environment=names.FORK_ENVIRONMENT)

    def _runners(self) -> Iterator[Message]:
        runners = self._api.paginate(payloads.Runner, "actions/runners", "runners")
        online = [{label.name.lower() for label in runner.labels} for runner in runners if runner.status == "online"]
        for labels in self._runner_labels:
            if not any(available.issuperset(map(str.lower, labels)) for available in online):
                yield Message("doctor.no-runner", labels=NameList(labels, len(labels)))

    def _readable_teams(self) -> Iterator[Message]:
        for team in self._teams:
            if not read_team_members(self._api, team):
                yield Message("doctor.no-team", team=team)
        if self._has_bot_workflow:
            secrets = [
                secret.name
                for path in ("actions/secrets", "actions/organization-secrets")
                for secret in self._api.paginate(payloads.Secret, path, "secrets")
            ]
            if "CHECKS_APP_KEY" not in secrets:
                yield Message("doctor.no-app")

    @cached_property
    def _release_branch_names(self) -> list[str]:
        patterns = LintKeys.of(self._policy).title.release_branches or _USUAL_RELEASE_BRANCHES
        branches = islice(self._api.paginate(payloads.BranchName, "branches"), _MAX_BRANCHES_READ)
        matching = [branch.name for branch in branches if any(fnmatchcase(branch.name, item) for item in patterns)]
        return [name for name in matching if name != self._repository.default_branch][-_MAX_RELEASE_BRANCHES:]

    @cached_property
    def _runner_labels(self) -> list[tuple[str, ...]]:
        requests = [suite.hardware for suite in self._policy.suites.values() if suite.hardware]
        return list(dict.fromkeys(filter(None, map(self._policy.runner_labels, requests))))

    def _read_teams(self) -> list[str]:
        approvals = BotKeys.of(self._policy).approvals
        reviewers = {reviewer for approval in approvals for reviewer in approval.reviewers}
        if CODE_OWNERS in reviewers:
            reviewers.update(
                owner for rule in read_code_owners(self.default_branch.settings.top) for owner in rule.owners
            )
        return sorted(reviewer for reviewer in reviewers if "/" in reviewer)

    def _context_of(self, branch: str) -> CommitContext:
        tip = self._api.get(Branch, f"branches/{quote(branch)}").commit.sha
        return CommitContext(self._session, self._repository, 0, branch, tip, PullRequest())
