"""Finds policy settings that are valid but refer to nothing in the project, as after a typo or a rename."""

from collections.abc import Iterator

from checks.core.observation import Observation
from checks.core.paths import is_within, join_paths
from checks.core.policy import Policy
from checks.core.test_id import TestId
from checks.python.project import Project
from checks.steps.tests.policy import TestsKeys
from checks.steps.tests.quarantine import quarantined_id


def review_policy(policy: Policy, project: Project) -> Iterator[Observation]:
    yield from _targets_without_tests(policy, project)
    yield from _missing_source_folders(policy, project)
    yield from _missing_quarantined_files(policy, project)
    yield from _unused_runners(policy)


def _targets_without_tests(policy: Policy, project: Project) -> Iterator[Observation]:
    for name, suite in policy.suites.items():
        if not suite.tests:  # the suite is whatever pytest finds, so the policy names nothing
            continue
        for target in project.suite_targets[name]:
            target_path = TestId(target).path
            if not any(is_within(test_file, target_path) for test_file in project.suite_files[name]):
                yield Observation("run-policy", {"suite": name, "path": target}, case="suite")


def _missing_source_folders(policy: Policy, project: Project) -> Iterator[Observation]:
    for source in policy.sources:
        if not (project.top / join_paths(project.root, source)).is_dir():
            yield Observation("run-policy", {"path": source}, case="source")


def _missing_quarantined_files(policy: Policy, project: Project) -> Iterator[Observation]:
    for entry in TestsKeys.of(policy).quarantine:
        if quarantined_id(entry, project.root).path not in project.files:
            yield Observation("run-policy", {"test": entry}, case="quarantine")


def _unused_runners(policy: Policy) -> Iterator[Observation]:
    used_labels = {suite.hardware.label for suite in policy.suites.values() if suite.hardware}
    for label, device in policy.hardware.items():
        if device.runners and label not in used_labels:
            yield Observation("run-policy", {"label": label}, case="hardware")
