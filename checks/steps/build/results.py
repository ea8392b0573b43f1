"""The data of the `build` step, which the steps that run the project's code read."""

from dataclasses import dataclass

from checks.context import RunContext
from checks.core.observation import Observation


@dataclass(frozen=True)
class BuildResult:
    failure: Observation | None


def build_has_failed(context: RunContext) -> bool:
    result = context.results.get(BuildResult)
    return result is not None and result.failure is not None
