"""Makes a new program by editing one literal or one container of another."""

import ast
import random
from typing import TypeGuard

from checks.standalone.paddock_checks_plugin.compare.protocol import Outcome
from checks.steps.compare.inputs.arguments import ArgumentMaker
from checks.steps.compare.inputs.literals import LiteralVariations, number_source
from checks.steps.compare.inputs.outline import Outline
from checks.steps.compare.program import Program
from checks.steps.compare.source_text import literal_value

_WEIGHT_OF_OBSERVED_LITERAL = 6
_MIN_SHARED_TEXT = 2


def is_number(value: object) -> TypeGuard[float]:
    """Return whether the value is a number with which arithmetic in floats cannot overflow."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e100


class LiteralEdits:
    def __init__(self, literals: LiteralVariations, arguments: ArgumentMaker, generator: random.Random) -> None:
        self._literals = literals
        self._arguments = arguments
        self._random = generator

    def vary_literal(self, outline: Outline, outcome: Outcome) -> Program | None:
        """Prefer a literal that was seen to arrive in the changed code."""
        literals = [(node, value) for node, value in outline.literals if value is not None]
        if not literals:
            return None
        weights = [_WEIGHT_OF_OBSERVED_LITERAL if _was_observed(value, outcome) else 1 for _, value in literals]
        ((node, value),) = self._random.choices(literals, weights)
        if isinstance(value, bool):
            source = repr(not value)
        elif is_number(value):
            source = number_source(self._literals.number(value))
        elif isinstance(value, str):
            source = repr(self._literals.text(value))
        elif isinstance(value, bytes):
            source = repr(self._literals.text(value.decode("latin-1")).encode("latin-1", "replace"))
        else:
            return None
        return outline.program.with_source(outline.text.with_replaced(node, source))

    def match_comparison(self, outline: Outline, outcome: Outcome) -> Program | None:
        """Edit a literal so that a comparison in the changed code, which may have been derived from it, tips over."""
        if not outcome.comparisons:
            return None
        actual, wanted = map(literal_value, self._random.sample(list(self._random.choice(outcome.comparisons)), 2))
        edits = []
        for node, value in outline.literals:
            if isinstance(value, str) and isinstance(actual, str) and isinstance(wanted, str) and actual in value:
                new_part = self._random.choice([wanted, wanted, wanted.swapcase()])
                edits.append((node, repr(value.replace(actual, new_part, 1))))
            elif is_number(value) and is_number(actual) and is_number(wanted):
                edits.append((node, number_source(self._number_towards(value, actual, wanted))))
        return outline.program.with_source(outline.text.with_replaced(*self._random.choice(edits))) if edits else None

    def vary_container(self, outline: Outline, outcome: Outcome) -> Program | None:
        if not outline.containers:
            return None
        node = self._random.choice(outline.containers)
        parts = outline.parts_of(node)
        if not parts:
            item = self._arguments.anything()
            parts = [f"'a': {item}" if isinstance(node, ast.Dict) else item]
            return outline.program.with_source(outline.with_parts(node, parts), keeps_types=False)
        index = self._random.randrange(len(parts))
        before, part, after = parts[:index], parts[index], parts[index + 1 :]
        options = [[], [part], before + after, [*before, part, part, *after], [*parts, part], parts[::-1], parts * 3]
        options.append(self._random.sample(parts, len(parts)))
        # A tuple is often a record with a fixed number of fields, and a dictionary one with required keys.
        keeps_types = isinstance(node, ast.List | ast.Set)
        return outline.program.with_source(outline.with_parts(node, self._random.choice(options)), keeps_types)

    def replace_item(self, outline: Outline, outcome: Outcome) -> Program | None:
        """Give a literal another type, such as None in a list of numbers, or 1.0 for 1."""
        if not outline.literals:
            return None
        node, value = self._random.choice(outline.literals)
        options = [self._arguments.anything(), *([repr(float(value)), repr(str(value))] if is_number(value) else [])]
        source = outline.text.with_replaced(node, self._random.choice(options))
        return outline.program.with_source(source, keeps_types=False)

    def _number_towards(self, value: float, actual: float, wanted: float) -> float:
        """Assume that the operand moves with the literal, either by the same amount or by the same factor."""
        shifted = value + wanted - actual
        scaled = value * wanted / actual if actual else shifted
        result = self._random.choice([shifted, scaled])
        if isinstance(value, int) and abs(result) < 1e300:
            return round(result) + self._random.choice([0, 0, -1, 1])
        return float(result) * self._random.choice([1, 1, 0.99999, 1.00001])


def _was_observed(value: object, outcome: Outcome) -> bool:
    text = str(value).casefold()
    for observed in outcome.observed_values:
        shorter, longer = sorted([text, observed.casefold()], key=len)
        if shorter == longer or (isinstance(value, str) and len(shorter) >= _MIN_SHARED_TEXT and shorter in longer):
            return True
    return False
