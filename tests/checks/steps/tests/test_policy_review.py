"""Parts of a policy that name nothing in the project."""

from checks.config.policy_file import parse_policy
from checks.core.paths import PathSet
from checks.python.project import Project
from checks.steps.tests.policy_review import review_policy


def test_only_the_tests_sources_and_runners_that_refer_to_nothing_are_reported(tmp_path):
    targets = ("tests/a", "tests/b/test_b.py::test_x", "tests/gone")
    hardware = {"gpu": {"runners": "big"}, "xpu": {"runners": "big"}, "hpu": {"probe": "true"}}
    policy = parse_policy(
        {"suites": {"unit": {"tests": targets, "hardware": "gpu"}}, "hardware": hardware, "sources": [".", "scr"]}
    )
    files = ("tests/a/test_a.py", "tests/b/test_b.py")
    project = Project(tmp_path, "", frozenset(files), (), {"unit": targets}, {"unit": files}, (), str, PathSet([]))
    assert [observation.facts for observation in review_policy(policy, project)] == [
        {"suite": "unit", "path": "tests/gone"},
        {"path": "scr"},
        {"label": "xpu"},
    ]
