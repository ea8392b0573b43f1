"""The data of the `measure` step."""

from dataclasses import dataclass, field

from checks.core.report import Measurement, MeasurementRun


@dataclass
class MeasureResults:
    runs: list[MeasurementRun] = field(default_factory=list)
    """One entry for each measurement that the change calls for."""
    rows: list[Measurement] = field(default_factory=list)
