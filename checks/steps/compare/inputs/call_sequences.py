"""Makes calls of the changed functions, and adds method calls to programs, for bugs that need a sequence of calls."""

import ast
import builtins
import keyword
import random
import re

from checks.python.units import words_in
from checks.standalone.paddock_checks_plugin.compare.protocol import RESULT, Outcome
from checks.steps.compare.changed_code import ChangedCode
from checks.steps.compare.inputs.arguments import Argument, ArgumentMaker
from checks.steps.compare.inputs.outline import Outline
from checks.steps.compare.inputs.signatures import Signature, SignatureIndex, callee_name, signature_of
from checks.steps.compare.program import Program, as_operand

_BINARY_OPERATORS = {
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&", "or": "|", "xor": "^"},
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "matmul": "@", "pow": "**"},
}
# How a test reaches each special method. `{0}` is the object, and `{1}` is its arguments.
_SPECIAL_METHODS = {
    **{name: f"{name}({{0}})" for name in ("len", "iter", "next", "reversed", "repr", "str", "bool", "int", "abs")},
    **{name: f"{{0}} {operator} {{1}}" for name, operator in _BINARY_OPERATORS.items()},
    **{f"r{name}": f"{{1}} {operator} {{0}}" for name, operator in _BINARY_OPERATORS.items()},
    **{"getitem": "{0}[{1}]", "contains": "{1} in {0}", "call": "{0}({1})", "neg": "-{0}", "invert": "~{0}"},
    **{"hash": "len({{{0}, {1}}})", "format": "format({0}, {1})", "float": "float({0})"},
    **dict.fromkeys(("copy", "reduce", "reduce_ex", "getstate", "setstate"), "copy.copy({0})"),
    "deepcopy": "copy.deepcopy({0})",
}
_CHANGED_METHOD_WEIGHT = 6
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def snake_case(name: str) -> str:
    return _WORD_BOUNDARY.sub("_", name).lower().strip("_")


class CallSequences:
    def __init__(
        self, code: ChangedCode, signatures: SignatureIndex, arguments: ArgumentMaker, generator: random.Random
    ) -> None:
        self._signatures = signatures
        self._arguments = arguments
        self._random = generator
        self._changed: dict[str, Signature] = {}
        for module in code.head:
            for name, node in module.functions.items():
                self._changed[name] = signature_of(node, is_method="." in name)

    def call_of(self, name: str) -> Argument | None:
        """Return an expression that calls the changed function with this dotted name."""
        signature = self._changed[name]
        class_name = name.rpartition(".")[0]
        spelling = self._arguments.usage.spellings.get(class_name or name)
        if spelling is None:
            return None
        if not signature.needs_instance:
            arguments = self._arguments.for_call(signature)
            callee = f"{spelling}.{signature.name}" if class_name and signature.name != "__new__" else spelling
            return Argument(f"{callee}({arguments.source})", arguments.keeps_types)
        instance = self._arguments.instance_of(class_name)
        call = instance and self._method_call(instance.source, class_name, signature)
        if instance and call:
            return Argument(call.source, call.keeps_types and instance.keeps_types)
        return instance

    def call_method(self, outline: Outline, outcome: Outcome) -> Program | None:
        """Call a method of one of the program's objects, before the last line or as the new last line."""
        program = outline.program
        candidates = []
        for variable, class_names in outcome.classes.items():
            for class_name in class_names:
                for name, signature in self._signatures.methods_of(class_name).items():
                    is_callable = not name.startswith("_") or name.strip("_") in (*_SPECIAL_METHODS, "setitem")
                    weight = _CHANGED_METHOD_WEIGHT if f"{class_name}.{name}" in self._changed else 1
                    candidates += [(variable, class_names[0], signature)] * weight * is_callable
        if not candidates:
            return None
        variable, class_name, signature = self._random.choice(candidates)
        last_line = program.expression
        is_new_variable = variable.startswith(RESULT)
        if is_new_variable:
            value = program.applied(variable)
            variable = _unused_name(snake_case(class_name), program)
            last_line = f"{variable} = {value}"
        call = self._method_call(variable, class_name, signature)
        if call is None:
            return None
        if signature.name == "__setitem__":
            lines = [last_line, call.source, variable] if is_new_variable else [call.source, last_line]
        else:
            goes_last = is_new_variable or self._random.random() < 0.5
            lines = [last_line, call.source] if goes_last else [call.source, last_line]
        return program.with_source(program.with_last_lines(*lines), call.keeps_types)

    def name_value(self, outline: Outline, outcome: Outcome) -> Program | None:
        """Move an object or a container of the last line into a variable, so that a change to it is noticed."""
        program = outline.program
        candidates: list[tuple[ast.expr, str]] = []
        for node in outline.nodes:
            if node.lineno == len(outline.lines) and outline.text.of(node) != program.expression:
                if isinstance(node, ast.List | ast.Dict | ast.Set):
                    candidates.append((node, "data" if isinstance(node, ast.Dict) else "items"))
                elif isinstance(node, ast.Call) and callee_name(node).isidentifier():
                    candidates.append((node, snake_case(callee_name(node))))
        if not candidates:
            return None
        node, name = self._random.choice(candidates)
        name = _unused_name(name, program)
        last_line = program.with_source(outline.text.with_replaced(node, name)).expression
        return program.with_source(program.with_last_lines(f"{name} = {outline.text.of(node)}", last_line))

    def repeat_or_drop_statement(self, outline: Outline, outcome: Outcome) -> Program | None:
        program = outline.program
        if not outline.statements or self._random.random() < 0.3:
            return program.with_source(program.with_last_lines(program.expression, program.expression))
        lines = outline.lines_of(self._random.choice(outline.statements))
        return program.with_source(outline.with_lines(lines, outline.lines[lines] * self._random.choice([0, 2])))

    def _method_call(self, receiver: str, class_name: str, signature: Signature) -> Argument | None:
        name = signature.name
        if signature.is_property:
            return Argument(f"{receiver}.{name}")
        arguments = self._arguments.for_call(signature)
        if not name.startswith("__"):
            return Argument(f"{receiver}.{name}({arguments.source})", arguments.keeps_types)
        name = name.strip("_")
        if name == "setitem" and len(signature.parameters) == 2:
            key, value = (
                self._arguments.for_parameter(signature.name, parameter) for parameter in signature.parameters
            )
            return Argument(f"{receiver}[{key.source}] = {value.source}", key.keeps_types and value.keeps_types)
        if name not in _SPECIAL_METHODS:
            return None
        if name == "hash" or (name in _BINARY_OPERATORS and self._random.random() < 0.7):
            arguments = self._arguments.instance_of(class_name) or Argument(receiver)
        template = _SPECIAL_METHODS[name]
        operand = as_operand(arguments.source) if " " in template and arguments.source else arguments.source
        return Argument(template.format(receiver, operand), arguments.keeps_types or "{1}" not in template)


def _unused_name(name: str, program: Program) -> str:
    taken = words_in(program.source) | program.host.words | set(dir(builtins))
    if name in taken or keyword.iskeyword(name):
        name = "value"
    numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
    return name if name not in taken else next(candidate for candidate in numbered if candidate not in taken)
