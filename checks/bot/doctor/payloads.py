"""Models of the responses about a repository's settings, which only `checks doctor` reads."""

from checks.bot.github.payloads import Label, Payload


class ActionsPermissions(Payload):
    enabled: bool
    allowed_actions: str = "all"


class WorkflowPermissions(Payload):
    default_workflow_permissions: str


class ForkApproval(Payload):
    approval_policy: str


class ProtectionRule(Payload):
    type: str


class Environment(Payload):
    protection_rules: tuple[ProtectionRule, ...] = ()


class Runner(Payload):
    status: str
    labels: list[Label]


class BranchName(Payload):
    name: str


class Secret(Payload):
    name: str
