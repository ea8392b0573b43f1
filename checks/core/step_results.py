"""Lets a step read the data of the steps that ran before it."""

from typing import TypeVar

Data = TypeVar("Data")


class StepResults:
    """The data that each finished step collected or merged, looked up by its class."""

    def __init__(self) -> None:
        self._results: list[object] = []

    def add(self, data: object) -> None:
        self._results.append(data)

    def get(self, data_class: type[Data]) -> Data | None:
        """Return the data of the given class, or None if the step that produces it did not run."""
        for data in self._results:
            if isinstance(data, data_class):
                return data
        return None
