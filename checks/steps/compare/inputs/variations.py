"""Makes a new program by editing one value or one argument list of another. call_sequences.py edits its statements."""

import ast
import random
from collections.abc import Callable, Sequence
from typing import TypeGuard, TypeVar

from checks.standalone.paddock_checks_plugin.compare.protocol import Outcome
from checks.steps.compare.inputs.arguments import ArgumentMaker
from checks.steps.compare.inputs.call_sequences import CallSequences
from checks.steps.compare.inputs.literals import LiteralVariations, number_source
from checks.steps.compare.inputs.outline import Outline
from checks.steps.compare.inputs.signatures import Parameter, SignatureIndex, callee_name
from checks.steps.compare.program import Program
from checks.steps.compare.source_text import literal_value

Item = TypeVar("Item")
Variation = Callable[[Outline, Outcome], Program | None]
"""It is given a program and what that program did on the head. It returns None if it does not apply."""

_MAX_SOURCE_LENGTH = 5000
_CHANCE_OF_FURTHER_EDIT = 0.35
_MAX_ATTEMPTS = 8


class Variations:
    def __init__(
        self,
        signatures: SignatureIndex,
        literals: LiteralVariations,
        arguments: ArgumentMaker,
        sequences: CallSequences,
        changed_words: set[str],
        generator: random.Random,
    ) -> None:
        """`changed_words` are the identifiers in the changed functions. Parameters with those names are preferred."""
        self._signatures = signatures
        self._literals = literals
        self._arguments = arguments
        self._sequences = sequences
        self._changed_words = changed_words
        self._random = generator
        self._weights: dict[Variation, int] = {
            self._vary_literal: 30,
            self._match_comparison: 6,
            self._vary_container: 10,
            self._replace_argument: 16,
            self._convert_value: 8,
            self._add_argument: 16,
            self._remove_argument: 3,
            sequences.call_method: 10,
            sequences.name_value: 2,
            sequences.repeat_or_drop_statement: 3,
        }

    def vary(self, outline: Outline, outcome: Outcome) -> Program | None:
        """Return the program after one or more random edits, or None if no edit gave valid Python."""
        result = None
        for _ in range(_MAX_ATTEMPTS):
            (variation,) = self._random.choices(list(self._weights), list(self._weights.values()))
            program = variation(outline, outcome)
            if program and len(program.source) <= _MAX_SOURCE_LENGTH and program.tree:
                result = program
                if self._random.random() > _CHANCE_OF_FURTHER_EDIT:
                    break
                outline = Outline(program)
        return result

    def _pick(self, items: Sequence[Item]) -> Item | None:
        return self._random.choice(items) if items else None

    def _vary_literal(self, outline: Outline, outcome: Outcome) -> Program | None:
        node, value = self._pick(outline.literals) or (None, None)
        if node is None or value is None:
            return None
        if isinstance(value, bool):
            source = repr(not value)
        elif isinstance(value, int | float) and abs(value) < 1e300:
            source = number_source(self._literals.number(value))
        elif isinstance(value, str):
            source = repr(self._literals.text(value, self._arguments.texts))
        elif isinstance(value, bytes):
            source = repr(self._literals.text(value.decode("latin-1"), ()).encode("latin-1", "replace"))
        else:
            return None
        return outline.program.with_source(outline.text.with_replaced(node, source))

    def _match_comparison(self, outline: Outline, outcome: Outcome) -> Program | None:
        """Edit a literal so that a comparison in the changed code, which may have been derived from it, tips over."""
        if not outcome.comparisons:
            return None
        actual, wanted = map(literal_value, self._random.sample(list(self._random.choice(outcome.comparisons)), 2))
        edits = []
        for node, value in outline.literals:
            if isinstance(value, str) and isinstance(actual, str) and isinstance(wanted, str) and actual in value:
                new_part = self._random.choice([wanted, wanted, wanted.swapcase()])
                edits.append((node, repr(value.replace(actual, new_part, 1))))
            elif _is_number(value) and _is_number(actual) and _is_number(wanted):
                edits.append((node, number_source(self._number_towards(value, actual, wanted))))
        edit = self._pick(edits)
        return outline.program.with_source(outline.text.with_replaced(*edit)) if edit else None

    def _number_towards(self, value: float, actual: float, wanted: float) -> float:
        """Assume that the operand moves with the literal, either by the same amount or by the same factor."""
        shifted = value + wanted - actual
        scaled = value * wanted / actual if actual else shifted
        result = self._random.choice([shifted, scaled])
        if isinstance(value, int) and abs(result) < 1e300:
            return round(result) + self._random.choice([0, 0, -1, 1])
        return float(result) * self._random.choice([1, 1, 0.99999, 1.00001])

    def _vary_container(self, outline: Outline, outcome: Outcome) -> Program | None:
        node = self._pick(outline.containers)
        if node is None:
            return None
        parts = outline.parts_of(node)
        if not parts:
            item = self._arguments.anything()
            parts = [f"'a': {item}" if isinstance(node, ast.Dict) else item]
            return outline.program.with_source(outline.with_parts(node, parts), keeps_types=False)
        index = self._random.randrange(len(parts))
        before, part, after = parts[:index], parts[index], parts[index + 1 :]
        options = [[], [part], before + after, [*before, part, part, *after], [*parts, part], parts[::-1], parts * 3]
        options.append(self._random.sample(parts, len(parts)))
        # A tuple is often a record with a fixed number of fields.
        new_parts = self._random.choice(options)
        keeps_types = not isinstance(node, ast.Tuple) or new_parts == parts
        return outline.program.with_source(outline.with_parts(node, new_parts), keeps_types)

    def _replace_argument(self, outline: Outline, outcome: Outcome) -> Program | None:
        node, parameter = self._pick_argument(outline) or (None, None)
        if node is None:
            return None
        argument = self._arguments.for_parameter(parameter, outline.program.host.test.path)
        return outline.program.with_source(outline.text.with_replaced(node, argument.source), argument.keeps_types)

    def _convert_value(self, outline: Outline, outcome: Outcome) -> Program | None:
        """Pass the same value in another type, such as an iterator for a list, or 1.0 for 1."""
        node, parameter = self._pick_argument(outline) or (None, None)
        if self._random.random() < 0.3:  # the value may also be an item of a container
            node, parameter = (self._pick(outline.literals) or (None,))[0], None
        if node is None:
            return None
        source = outline.text.of(node)
        value = literal_value(source)
        conversions = {"iter": f"iter({source})"}
        if _is_number(value):
            conversions = {"float": f"{float(value)}", "str": repr(source), "decimal": f"Decimal('{source}')"}
        elif isinstance(value, str):
            conversions |= {"bytes": repr(value.encode(errors="replace")), "path": f"Path({source})"}
            conversions["list"] = f"[{source}]"
        elif isinstance(value, bytes):
            conversions = {"str": repr(value.decode("latin-1")), "bytearray": f"bytearray({source})"}
        else:
            conversions |= {"tuple": f"tuple({source})", "set": f"set({source})", "list": f"[{source}]"}
        type_name = self._random.choice(list(conversions))
        declared = f"{parameter.name} {ast.unparse(parameter.annotation or ast.Name(''))}" if parameter else ""
        is_declared = type_name in ("iter", "float", "bytes", "decimal") and type_name in declared.lower()
        return outline.program.with_source(outline.text.with_replaced(node, conversions[type_name]), is_declared)

    def _pick_argument(self, outline: Outline) -> tuple[ast.expr, Parameter | None] | None:
        arguments = [argument for call in outline.calls for argument in self._arguments.arguments_of(call)]
        named_in_change = [pair for pair in arguments if pair[1] and pair[1].name in self._changed_words]
        return self._pick(arguments + 3 * named_in_change)

    def _add_argument(self, outline: Outline, outcome: Outcome) -> Program | None:
        candidates = []
        for call in outline.calls:
            for parameter in self._omitted_parameters(call):
                candidates += [(call, parameter)] * (5 if parameter.name in self._changed_words else 1)
        if not candidates:
            return None
        call, parameter = self._random.choice(candidates)
        argument = self._arguments.for_parameter(parameter, outline.program.host.test.path)
        parts = outline.parts_of(call)
        if parameter.is_variadic:
            parts.insert(len(call.args), argument.source)
        else:
            parts.append(f"{parameter.name}={argument.source}")
        return outline.program.with_source(outline.with_parts(call, parts), argument.keeps_types)

    def _omitted_parameters(self, call: ast.Call) -> list[Parameter]:
        name = callee_name(call)
        signature = self._signatures.of_callee(name)
        parameters = {keyword: Parameter(keyword) for keyword in sorted(self._arguments.keywords_by_callee[name])}
        if signature and signature.takes_any_keyword:  # they may be passed on to a changed function
            parameters |= {parameter.name: parameter for parameter in self._sequences.optional_parameters}
        if signature:
            parameters |= {parameter.name: parameter for parameter in signature.parameters}
        given = {parameter.name for _, parameter in self._arguments.arguments_of(call) if parameter}
        return [item for item in parameters.values() if item.name not in given or item.is_variadic]

    def _remove_argument(self, outline: Outline, outcome: Outcome) -> Program | None:
        call = self._pick(outline.calls)
        parts = outline.parts_of(call) if call else []
        if call is None or not parts:
            return None
        # Removing a positional argument other than the last would shift those after it to other parameters.
        del parts[self._random.randrange(max(0, len(call.args) - 1), len(parts))]
        return outline.program.with_source(outline.with_parts(call, parts))


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e100
