"""Reads the arcs that the change tracer recorded. standalone/paddock_checks_tracer/recording.py writes them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from checks.standalone.paddock_checks_tracer.recording import ARCS_FILE


@dataclass(frozen=True)
class RecordedArcs:
    """Some of the arcs that one file ran in one context."""

    context: str
    file: str
    """The absolute path."""
    arcs: list[tuple[int, int]]

    @property
    def lines_and_calls(self) -> list[int]:
        """The lines that ran, and -N for each call of the function that starts on line N."""
        lines = {end for _, end in self.arcs if end > 0}
        # An arc's start normally ended an earlier arc. It does not after a call, or where a generator resumes.
        return list(lines.union(start for start, _ in self.arcs))


def read_recorded_arcs(run_folder: Path) -> Iterator[RecordedArcs]:
    if not (run_folder / ARCS_FILE).exists():
        return
    with (run_folder / ARCS_FILE).open("rb") as records:
        for record in records:
            context, file, arcs = json.loads(record)
            yield RecordedArcs(context, file, [(start, end) for start, end in arcs])
