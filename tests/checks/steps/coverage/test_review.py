"""The findings about the threshold and about unmeasured files."""

import pytest

from checks.core.report import Counts, Coverage, Unmeasured
from checks.steps.coverage.review import review_coverage
from tests.checks.repo import CALC

ADD = "calc/add.py"


@pytest.mark.parametrize(("finished", "case"), [(True, "message"), (False, "unfinished")])
def test_low_patch_coverage_blocks_only_if_the_tests_finished(finished, case):
    (observation,) = review_coverage(Coverage(patch=Counts.of(1, 0, 1), threshold=80), finished)
    assert (observation.case, observation.may_block) == (case, finished)


def test_a_file_that_the_project_omits_is_distinguished_from_one_that_no_report_can_measure():
    files = [
        Unmeasured(path="a.py", language="Python", lines=1, omitted=True),
        Unmeasured(path="a.c", language="C", lines=1),
    ]
    found = review_coverage(Coverage(patch=Counts.of(0, 0, 0), not_measured=files), True)
    assert [observation.case for observation in found] == ["omitted", "message"]


def test_the_threshold_blocks_and_is_met_exactly(repo):
    repo.start(CALC | {"checks.toml": "coverage.threshold = 80"})
    result = repo.append(ADD, "A = 1\nB = 2\ndef f():\n    pass\n").checks("run")
    assert (result.code, result.rules("coverage-t")) == (1, [("coverage-threshold", "error")])
    assert repo.append(ADD, "C = 3\n").checks("run").code == 0


def test_low_patch_coverage_cannot_block_when_the_tests_did_not_all_run(repo):
    policy = (
        "coverage.threshold = 80\n[suites.add]\ntests = 'tests/test_add.py'\n[suites.mul]\ntests = 'tests/test_mul.py'"
    )
    result = repo.start(CALC | {"checks.toml": policy}).append(ADD, "A = 1\n").checks("run", "--suite", "mul")
    assert (result.code, result.rules("coverage-t")) == (0, [("coverage-threshold", "warning")])
