"""Makes a new program by replacing, adding or removing one argument of a call."""

import ast
import random
from collections.abc import Mapping
from dataclasses import dataclass

from checks.standalone.paddock_checks_plugin.compare.protocol import Outcome
from checks.steps.compare.inputs.arguments import Argument, ArgumentMaker
from checks.steps.compare.inputs.literal_edits import is_number
from checks.steps.compare.inputs.outline import Outline
from checks.steps.compare.inputs.signatures import Parameter, SignatureIndex, callee_name
from checks.steps.compare.program import Program
from checks.steps.compare.source_text import literal_value

_WEIGHT_OF_RELEVANT_PARAMETER = 5
_WEIGHT_OF_OMITTED_PARAMETER = 0.4


@dataclass(frozen=True)
class _Slot:
    """A place for an argument in a call. `node` is what is passed there now, if anything."""

    call: ast.Call
    parameter: Parameter | None
    node: ast.expr | None


class ArgumentEdits:
    def __init__(
        self,
        signatures: SignatureIndex,
        arguments: ArgumentMaker,
        relevant_names: Mapping[str, int],
        generator: random.Random,
    ) -> None:
        self._signatures = signatures
        self._arguments = arguments
        self._relevant_names = relevant_names
        self._random = generator

    def set_argument(self, outline: Outline, outcome: Outcome) -> Program | None:
        slot = self._pick_slot(outline, includes_omitted=True)
        if slot is None:
            return None
        callee = callee_name(slot.call)
        if slot.parameter and self._random.random() < 0.5:
            return self._with_argument(outline, slot, self._arguments.boundary_value(callee, slot.parameter))
        return self._with_argument(outline, slot, self._arguments.for_parameter(callee, slot.parameter))

    def convert_argument(self, outline: Outline, outcome: Outcome) -> Program | None:
        """Pass the same value in another type, such as an iterator for a list, or 1.0 for 1."""
        slot = self._pick_slot(outline, includes_omitted=False)
        if slot is None or slot.node is None:
            return None
        conversions = _conversions(outline.text.of(slot.node))
        declared = ""
        if slot.parameter:
            declared = f"{slot.parameter.name} {ast.unparse(slot.parameter.annotation or ast.Name(''))}".lower()
        declared_types = [name for name in ("iter", "float", "bytes", "decimal") if name in declared]
        type_name = self._random.choice([*conversions, *(name for name in declared_types * 3 if name in conversions)])
        program = self._with_argument(outline, slot, Argument(conversions[type_name], type_name in declared_types))
        return program.with_guesses(program.guesses | outline.program.guesses)  # it may be a guess that was converted

    def remove_argument(self, outline: Outline, outcome: Outcome) -> Program | None:
        calls = [call for call in outline.calls if call.args or call.keywords]
        if not calls:
            return None
        call = self._random.choice(calls)
        parts = outline.parts_of(call)
        # Removing a positional argument other than the last would shift those after it to other parameters.
        del parts[self._random.randrange(max(0, len(call.args) - 1), len(parts))]
        return outline.program.with_source(outline.with_parts(call, parts))

    def _with_argument(self, outline: Outline, slot: _Slot, argument: Argument) -> Program:
        parameter = slot.parameter
        if slot.node is not None:
            source = outline.text.with_replaced(slot.node, argument.source)
        else:
            assert parameter is not None
            parts = outline.parts_of(slot.call)
            if parameter.is_variadic:
                parts.insert(len(slot.call.args), argument.source)
            else:
                parts.append(f"{parameter.name}={argument.source}")
            source = outline.with_parts(slot.call, parts)
        name = parameter.name if parameter and not parameter.is_variadic else None
        # A guess for this parameter is gone only if no other call still has it.
        replaces_guess = slot.node and name and self._signatures.is_passed_once(name, outline.calls)
        return outline.program.with_source(
            source, argument.keeps_types, name if replaces_guess or not argument.keeps_types else None
        )

    def _pick_slot(self, outline: Outline, includes_omitted: bool) -> _Slot | None:
        slots = []
        for call in outline.calls:
            given = self._signatures.arguments_of(call)
            slots += [_Slot(call, parameter, node) for node, parameter in given]
            if includes_omitted:
                given_names = {parameter.name for _, parameter in given if parameter and not parameter.is_variadic}
                slots += [_Slot(call, item, None) for item in self._parameters(call) if item.name not in given_names]
        return self._random.choices(slots, list(map(self._weight, slots)))[0] if slots else None

    def _weight(self, slot: _Slot) -> float:
        relevance = self._relevant_names.get(slot.parameter.name, 0) if slot.parameter else 0
        return _WEIGHT_OF_RELEVANT_PARAMETER * relevance or (1 if slot.node else _WEIGHT_OF_OMITTED_PARAMETER)

    def _parameters(self, call: ast.Call) -> list[Parameter]:
        """Return the callee's parameters, and the keywords that the tests pass to it."""
        callee = callee_name(call)
        signature = self._signatures.of_callee(callee)
        parameters = {keyword: Parameter(keyword) for keyword in sorted(self._arguments.usage.keywords[callee])}
        if signature and signature.takes_any_keyword:  # it may pass them on to anything
            passed_on = map(self._signatures.any_optional_parameter, self._relevant_names)
            parameters |= {parameter.name: parameter for parameter in passed_on if parameter}
        parameters |= {parameter.name: parameter for parameter in (signature.parameters if signature else ())}
        return list(parameters.values())


def _conversions(source: str) -> dict[str, str]:
    """Return expressions for the same value in other types, by a word that an annotation of that type would have."""
    value = literal_value(source)
    if is_number(value):
        return {"float": repr(float(value)), "str": repr(source), "decimal": f"Decimal('{value}')"}
    if isinstance(value, bytes):
        return {"str": repr(value.decode("latin-1")), "bytearray": f"bytearray({source})"}
    conversions = {"iter": f"iter({source})", "list": f"[{source}]"}
    if isinstance(value, str):
        return conversions | {"bytes": repr(value.encode(errors="replace")), "path": f"Path({source})"}
    return conversions | {"tuple": f"tuple({source})", "set": f"set({source})"}
