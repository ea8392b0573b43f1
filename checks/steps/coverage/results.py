"""The data that the `coverage` step collects on this machine, or merges from the CI jobs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from checks.core.observation import Observation
from checks.steps.coverage.measurements import Measurements
from checks.steps.coverage.project_coverage import ProjectCoverage


@dataclass(frozen=True)
class CoverageResults:
    measurements: Measurements
    base: ProjectCoverage | None = None
    """The project coverage of the base commit, if it is known."""
    ran_every_test: bool = True
    """Project coverage can be compared with the base's only if this is true."""
    ran_needed_tests: bool = True
    """True if every test that the change can affect ran to its end. Low patch coverage blocks only then."""
    carried_suites: Sequence[str] = ()
    """The suites that did not run in CI, whose coverage of unchanged files is taken from the base."""
    observations: Sequence[Observation] = ()
    """The problems with the coverage reports that commands wrote."""
    carried_flags: Collection[str] = ()
    """The flags under which no suite ran in CI, whose project coverage is that of the base."""
