"""Finds the parts of a policy that are well formed, yet name nothing in the project."""

from collections.abc import Iterator

from checks.core.observation import Observation
from checks.core.paths import is_within, join_paths
from checks.core.policy import Policy
from checks.python.project import Project
from checks.steps.tests.policy import TestsKeys


def review_policy(policy: Policy, project: Project) -> Iterator[Observation]:
    for name, suite in policy.suites.items():
        for target in project.suite_targets[name] if suite.tests else ():
            if not any(is_within(path, target.partition("::")[0]) for path in project.suite_files[name]):
                yield Observation("run-policy", {"suite": name, "path": target}, "suite")
    for source in policy.sources:
        if not (project.top / join_paths(project.root, source)).is_dir():
            yield Observation("run-policy", {"path": source}, "source")
    for entry in TestsKeys.of(policy).quarantine:
        if join_paths(project.root, entry.partition("::")[0].replace("\\", "/")) not in project.files:
            yield Observation("run-policy", {"test": entry}, "quarantine")
    used = {suite.hardware.label for suite in policy.suites.values() if suite.hardware}
    for label, device in policy.hardware.items():
        if device.runners and label not in used:
            yield Observation("run-policy", {"label": label}, "hardware")
