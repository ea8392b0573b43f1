"""Classifies a test's failure on the base by how well it demonstrates the bug.

From the strongest to the weakest, the kinds of evidence are:

- `assertion`: the old code gave a wrong result.
- `exception`: the old code raised an exception.
- `hang`: the test never finished, because it timed out or its process died.
- `absence`: the test uses a name or a parameter that the change adds. Any test of new code fails on the base in this
  way, whether or not the old code had a bug.
"""

import re
from collections.abc import Collection, Sequence
from typing import get_args

from checks.core.report import Evidence, Proof
from checks.runner.pytest_result import TestFailure

_MAX_REPORTED_TESTS = 500

# Matches the message of a failed `assert`, of unittest's assertions, or of `pytest.fail` and `pytest.raises`.
_ASSERTION_MESSAGE = re.compile(r"assert\b|AssertionError|Failed\b")
# Matches the errors that always mean absence, such as "AttributeError: module 'shop' has no attribute 'discount'".
_ABSENCE_MESSAGE = re.compile(
    r"ImportError|ModuleNotFoundError|AttributeError: module |TypeError: .*unexpected keyword"
)
# These errors mean absence only if the change defines the name. Otherwise they may be the bug itself.
_MISSING_NAME_MESSAGES = (
    # AttributeError: 'Cart' object has no attribute 'reset'
    re.compile(r"AttributeError: (?!'NoneType').* (?:has no|does not have the) attribute '?(?P<name>\w+)"),
    # NameError: name 'discount' is not defined
    re.compile(r"NameError: name '(?P<name>\w+)'"),
    # TypeError: Cart.total() takes 1 positional argument but 2 were given
    re.compile(r"TypeError: (?:\S+\.)?(?P<name>\w+)\(\) takes .* given"),
)


def classify_failure(failure: TestFailure, new_names: Collection[str] = ()) -> Evidence:
    """Return the kind of evidence that a failure is. `new_names` are the names that the change defines or edits."""
    if failure.is_collection_error or is_absence(failure.message, new_names):
        return "absence"
    return "assertion" if _ASSERTION_MESSAGE.match(failure.message) else "exception"


def is_absence(message: str, new_names: Collection[str]) -> bool:
    """Return whether an error, such as "NameError: ...", only says that a name or a parameter does not exist."""
    if _ABSENCE_MESSAGE.match(message):
        return True
    matches = (pattern.match(message) for pattern in _MISSING_NAME_MESSAGES)
    return any(match and match["name"] in new_names for match in matches)


def strongest_first(proofs: Sequence[Proof]) -> list[Proof]:
    """Sort tests by the strength of their evidence, and keep as many as a report lists."""
    order = [*get_args(Evidence), None]
    return sorted(proofs, key=lambda proof: order.index(proof.evidence))[:_MAX_REPORTED_TESTS]
