"""The policy keys that keep certain test failures from blocking. The `[suites]` table is in `checks.core.policy`."""

from typing import Annotated

from pydantic import Field

from checks.core.policy_types import ONE_OR_MANY, PolicyKeys


class TestsKeys(PolicyKeys):
    quarantine: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], ONE_OR_MANY] = ()
    tolerate_base_failures: bool = False
