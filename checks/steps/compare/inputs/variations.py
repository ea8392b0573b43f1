"""Makes a new program from another by one or more random edits."""

import random
from collections.abc import Callable

from checks.standalone.paddock_checks_plugin.compare.protocol import Outcome
from checks.steps.compare.inputs.argument_edits import ArgumentEdits
from checks.steps.compare.inputs.call_sequences import CallSequences
from checks.steps.compare.inputs.literal_edits import LiteralEdits
from checks.steps.compare.inputs.outline import Outline
from checks.steps.compare.program import Program

Edit = Callable[[Outline, Outcome], Program | None]
"""It is given a program and what that program did on the head. It returns None if it does not apply."""

_MAX_SOURCE_LENGTH = 5000
_CHANCE_OF_FURTHER_EDIT = 0.3
_MAX_ATTEMPTS = 8


class Variations:
    def __init__(
        self, literals: LiteralEdits, arguments: ArgumentEdits, sequences: CallSequences, generator: random.Random
    ) -> None:
        self._random = generator
        self._weights: dict[Edit, int] = {
            literals.vary_literal: 30,
            literals.match_comparison: 6,
            literals.vary_container: 8,
            literals.replace_item: 4,
            arguments.set_argument: 32,
            arguments.convert_argument: 6,
            arguments.remove_argument: 2,
            sequences.call_method: 8,
            sequences.name_value: 2,
            sequences.repeat_or_drop_statement: 2,
        }

    def vary(self, outline: Outline, outcome: Outcome) -> Program | None:
        """Return None if no edit gave valid Python."""
        result = None
        for _ in range(_MAX_ATTEMPTS):
            (edit,) = self._random.choices(list(self._weights), list(self._weights.values()))
            program = edit(outline, outcome)
            if program and len(program.source) <= _MAX_SOURCE_LENGTH and program.tree:
                result = program
                if self._random.random() > _CHANCE_OF_FURTHER_EDIT:
                    break
                outline = Outline(program)
        return result
