"""From what the tests did without a fix to the finding, by the table of docs/evidence.md."""

from dataclasses import replace

import pytest

from checks.core.report import Proof, Undoing
from checks.runner.pytest_result import TestFailure
from checks.steps.proof.review import Claim, evidence_of, review_proof

CLAIM = Claim([("a.py", 1)], None, None, None)
PASSED = Undoing(tests=1, covered=True)


def row(base, head="passed", evidence=None):
    return Proof(test="t", base=base, head=head, evidence=evidence, message="ImportError: new")


@pytest.mark.parametrize(
    ("message", "collecting", "evidence"),
    [
        ("assert 1 == 2", False, "assertion"),
        ("KeyError: 1", False, "exception"),
        ("KeyError: 1", True, "absence"),
        ("TypeError: f() got an unexpected keyword argument 'a'", False, "absence"),
    ],
)
def test_the_kind_of_evidence(message, collecting, evidence):
    assert evidence_of(TestFailure("t", collecting, message, None, None, "")) == evidence


@pytest.mark.parametrize(
    ("proof", "undoing", "found"),
    [
        ([row("failed", evidence="assertion"), row("error", evidence="absence")], PASSED, []),
        ([row("error", evidence="absence")], PASSED, [("proof-weak", "message", False)]),
        ([row("passed")], None, []),
        ([row("failed", "failed")], PASSED, []),
        ([row("passed", "failed")], Undoing(covered=True), []),
        ([row("passed", "failed")], PASSED, [("proof-unnoticed", "covered", True)]),
        ([row("passed")], PASSED, [("proof-unnoticed", "covered", True)]),
        ([], Undoing(covered=True), [("proof-unnoticed", "uncovered", True)]),
        ([], Undoing(obstacle="a link changed"), [("proof-unknown", "message", False)]),
    ],
)
def test_the_finding(proof, undoing, found):
    assert [(seen.rule, seen.case, seen.may_block) for seen in review_proof(proof, undoing, CLAIM)] == found


def test_the_advice_names_a_test_file_only_where_there_is_one():
    claims = CLAIM, replace(CLAIM, nearest="tests/test_a.py")
    assert [next(review_proof([], PASSED, claim)).fix for claim in claims] == [None, "proof-unnoticed.fix-near"]
