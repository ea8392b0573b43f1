"""The kind of evidence that a failure on the base is."""

import pytest

from checks.runner.pytest_result import TestFailure
from checks.steps.proof.evidence import classify_failure


@pytest.mark.parametrize(
    ("message", "is_collection_error", "evidence"),
    [
        ("assert 1 == 2", False, "assertion"),
        ("KeyError: 1", False, "exception"),
        ("KeyError: 1", True, "absence"),
        ("TypeError: f() got an unexpected keyword argument 'a'", False, "absence"),
    ],
)
def test_a_failure_is_classified_by_its_message_and_its_phase(message, is_collection_error, evidence):
    assert classify_failure(TestFailure("t", is_collection_error, message, None, None, "")) == evidence
