"""The policy keys that keep certain test failures from blocking. The `[suites]` table is in `checks.core.policy`."""

from typing import Annotated

from pydantic import Field

from checks.core.policy_types import ONE_OR_MANY, PolicyKeys

_NonEmptyText = Annotated[str, Field(min_length=1)]


class TestsKeys(PolicyKeys):
    quarantine: Annotated[tuple[_NonEmptyText, ...], ONE_OR_MANY] = ()
    """The node IDs of the tests, classes or files whose failures are only warnings."""
    tolerate_base_failures: bool = False
    """Whether a failure is only a warning if the test fails with the same error on the base commit."""
