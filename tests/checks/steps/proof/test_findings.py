"""The finding that follows from the outcomes of tests on the base, as docs/rules/proof.md lists them."""

from dataclasses import replace

import pytest

from checks.core.report import Proof, Undoing
from checks.steps.proof.findings import FixDetails, review_proof

FIX = FixDetails([("a.py", 1)])
PASSED_ON_BASE = Undoing(tests=1, covered=True)


def outcomes(base, head="passed", evidence=None):
    return Proof(test="t", base=base, head=head, evidence=evidence, message="ImportError: new")


@pytest.mark.parametrize(
    ("proof", "undoing", "found"),
    [
        ([outcomes("failed", evidence="assertion"), outcomes("error", evidence="absence")], PASSED_ON_BASE, []),
        ([outcomes("error", evidence="absence")], PASSED_ON_BASE, [("proof-weak", "message", False)]),
        ([outcomes("passed")], None, []),
        ([outcomes("failed", "failed")], PASSED_ON_BASE, []),
        ([outcomes("passed", "failed")], Undoing(covered=True), []),
        ([outcomes("passed", "failed")], PASSED_ON_BASE, [("proof-unnoticed", "covered", True)]),
        ([outcomes("passed")], PASSED_ON_BASE, [("proof-unnoticed", "covered", True)]),
        ([], Undoing(covered=True), [("proof-unnoticed", "uncovered", True)]),
        ([], Undoing(obstacle="a link changed"), [("proof-unknown", "message", False)]),
    ],
)
def test_the_outcomes_on_both_sides_decide_the_finding(proof, undoing, found):
    assert [
        (observation.rule, observation.case, observation.may_block) for observation in review_proof(proof, undoing, FIX)
    ] == found


def test_the_advice_names_a_test_file_only_where_there_is_one():
    with_test_file = replace(FIX, suggested_test_file="tests/test_a.py")
    assert next(review_proof([], PASSED_ON_BASE, FIX)).fix is None
    assert next(review_proof([], PASSED_ON_BASE, with_test_file)).fix == "proof-unnoticed.fix-near"
