"""Removes from an outcome whatever describes this machine. It would be wrong elsewhere, and may be private."""

from __future__ import annotations

import dataclasses
import os
import platform
import sys
import tempfile
from pathlib import Path

from .protocol import Outcome

_MIN_LENGTH = 5  # a shorter text, such as the user name `root`, is too common to tell anything
_MIN_VARIABLE_LENGTH = 8


class MachineValues:
    def __init__(self) -> None:
        scratch_root = Path(tempfile.gettempdir()).parent
        facts = [sys.prefix, sys.base_prefix, platform.python_version(), platform.node(), platform.release()]
        facts += [str(scratch_root), *scratch_root.parts[-2:]]  # a program may have split the path
        variables = [value for value in os.environ.values() if len(value) >= _MIN_VARIABLE_LENGTH]
        self._texts = {text for text in facts + variables if len(text) >= _MIN_LENGTH}

    def remove_from(self, outcome: Outcome) -> None:
        if outcome.error and (self._are_in(outcome.error.message) or " at 0x" in outcome.error.message):
            outcome.error = dataclasses.replace(outcome.error, message="")
        all_values = (outcome.results, outcome.variables, outcome.output)
        if self._are_in(repr((all_values, outcome.comparisons))):
            for values in all_values:
                for key in [key for key, literal in values.items() if self._are_in(key + literal)]:
                    del values[key]
            outcome.comparisons = [pair for pair in outcome.comparisons if not self._are_in("".join(pair))]

    def _are_in(self, text: str) -> bool:
        return any(value in text for value in self._texts)
