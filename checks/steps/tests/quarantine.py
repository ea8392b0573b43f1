"""Matches tests against the policy's `quarantine`, which lists the tests whose failures do not block."""

from checks.core.paths import join_paths
from checks.core.policy import Policy
from checks.core.test_id import TestId
from checks.steps.tests.policy import TestsKeys


def is_quarantined(test: str, policy: Policy, project_root: str) -> bool:
    """Return whether the policy's `quarantine` names the test, or its function, its class or its file."""
    for entry in TestsKeys.of(policy).quarantine:
        quarantined = quarantined_id(entry, project_root)
        if test == quarantined or test.startswith((f"{quarantined}::", f"{quarantined}[")):
            return True
    return False


def quarantined_id(entry: str, project_root: str) -> TestId:
    """Convert an entry, which is relative to the project's folder, to an ID relative to the top of the repository."""
    test = TestId(entry)
    return test.with_path(join_paths(project_root, test.path.replace("\\", "/")))
