"""Makes a program as short and plain as it can be while the two versions still differ in the same way."""

import ast
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from textwrap import dedent

from checks.steps.compare.inputs.generator import InputGenerator
from checks.steps.compare.inputs.inlining import assigned_names, inline_values
from checks.steps.compare.inputs.outline import Outline
from checks.steps.compare.inputs.signatures import SignatureIndex, callee_name
from checks.steps.compare.program import Program
from checks.steps.compare.search.difference import Difference

_MAX_ROUNDS = 60
_CANDIDATES_PER_BATCH = 12
_MAX_INLINED_LENGTH = 100

FindDifferences = Callable[[Sequence[Program]], list[Difference | None]]


def shrink(difference: Difference, find_differences: FindDifferences, inputs: InputGenerator) -> Iterator[Difference]:
    """Yield ever smaller examples, so that the caller still has the best so far if its time runs out."""
    tried = {difference.program.source}
    is_restoring = True  # that comes first and only once, since it would undo what the simplifications do
    for _ in range(_MAX_ROUNDS):
        outline = Outline(difference.program)
        if is_restoring:
            programs = _with_arguments_of_seed(outline, inputs)
        else:
            programs = map(difference.program.with_source, _simplifications(outline))
        valid = (program for program in programs if program.source not in tried and _is_valid(program))
        candidates = (_without_stale_guesses(program, inputs.signatures) for program in valid)
        smaller = None
        while smaller is None and (batch := list(islice(candidates, _CANDIDATES_PER_BATCH))):
            results = zip(batch, find_differences(batch), strict=True)
            for program, result in results:
                tried.add(program.source)
                if result and _is_as_good(result, difference):
                    smaller = result
                    break
        if smaller:
            difference = smaller
            yield difference
        elif is_restoring:
            is_restoring = False
        else:
            return


def _is_valid(program: Program) -> bool:
    return program.tree is not None and bool(program.expression)


def _is_as_good(new: Difference, old: Difference) -> bool:
    def error_types(difference: Difference) -> list[str | None]:
        return [outcome.error.type_name if outcome.error else None for outcome in (difference.base, difference.head)]

    if (new.kind == "crash") != (old.kind == "crash"):
        return False
    return new.weakness < old.weakness or (new.weakness == old.weakness and error_types(new) == error_types(old))


def _with_arguments_of_seed(outline: Outline, inputs: InputGenerator) -> Iterator[Program]:
    """Undo the edit of one argument, since a person chose the seed's value and the edit may not be needed."""
    program, signatures = outline.program, inputs.signatures
    seed_arguments: dict[tuple[str, str], list[str]] = defaultdict(list)
    for call in Outline(program.with_source(program.seed)).calls:
        for node, parameter in signatures.arguments_of(call):
            seed_arguments[callee_name(call), parameter.name if parameter else ""].append(ast.unparse(node))
    for call in reversed(outline.calls):
        for node, parameter in signatures.arguments_of(call):
            name = parameter.name if parameter else ""
            originals = seed_arguments[callee_name(call), name]
            if not program.seed:  # it was made from a signature, so the tests' own arguments take the seed's place
                originals = sorted(inputs.usage_in(program).arguments_for(callee_name(call), name), key=len)
            is_edited = ast.unparse(node) not in originals
            for original in originals[:1] if is_edited else []:
                replaced = name if name and signatures.is_passed_once(name, outline.calls) else None
                yield program.with_source(outline.text.with_replaced(node, original), parameter=replaced)


def _without_stale_guesses(program: Program, signatures: SignatureIndex) -> Program:
    """Forget the guesses whose arguments are gone."""
    if not program.guesses:
        return program
    passed = {""}
    for call in Outline(program).calls:
        passed.update(parameter.name for _, parameter in signatures.arguments_of(call) if parameter)
    return program.with_guesses(program.guesses & passed)


def _simplifications(outline: Outline) -> Iterator[str]:
    """Yield the sources of simpler programs, starting with those that remove the most."""
    yield from _with_fewer_statements(outline)
    for call in outline.calls:
        parts = outline.parts_of(call)
        for index in reversed(range(max(0, len(call.args) - 1), len(parts))):
            yield outline.with_parts(call, parts[:index] + parts[index + 1 :])
    for container in outline.containers:
        parts = outline.parts_of(container)
        for kept in _with_parts_removed(parts) if not isinstance(container, ast.Tuple) or len(parts) > 3 else []:
            yield outline.with_parts(container, kept)
    for node, value in outline.literals:
        if outline.text.of(node) not in outline.program.seed:  # the values that a person chose stay
            for simpler in _simpler_values(value):
                yield outline.text.with_replaced(node, repr(simpler))
    for name in assigned_names(outline.tree.body):
        source = inline_values(copy.deepcopy(outline.tree.body), [name])
        if max(map(len, source.split("\n"))) <= _MAX_INLINED_LENGTH:
            yield source


def _with_fewer_statements(outline: Outline) -> Iterator[str]:
    program = outline.program
    yield program.expression
    header_lines = len(program.host.decorators) + 1
    for statement in outline.statements:
        shorter = program.ending_at(statement.lineno + header_lines)
        if shorter:
            yield shorter.source
    for statement in reversed(outline.statements):
        yield outline.with_lines(outline.lines_of(statement), [])
    for node in ast.walk(outline.tree):
        if isinstance(node, ast.With):
            body = dedent("\n".join(outline.lines[node.lineno : node.end_lineno])).split("\n")
            yield outline.with_lines(outline.lines_of(node), [" " * node.col_offset + line for line in body])
        elif isinstance(node, ast.FunctionDef):
            for decorator in node.decorator_list:
                yield outline.with_lines(slice(decorator.lineno - 1, decorator.end_lineno), [])
            if not isinstance(node.body[0], ast.Pass):
                body_lines = slice(outline.lines_of(node.body[0]).start, node.end_lineno)
                yield outline.with_lines(body_lines, [" " * node.body[0].col_offset + "pass"])
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            yield outline.text.with_replaced(node, outline.text.of(node.value))


def _with_parts_removed(parts: Sequence[str]) -> Iterator[list[str]]:
    """Remove halves, then quarters, and so on down to single parts. One part always stays."""
    size = len(parts) // 2
    while size:
        for start in range(0, len(parts), size):
            yield [*parts[:start], *parts[start + size :]]
        size //= 2


def _simpler_values(value: object) -> Iterator[object]:
    if isinstance(value, str):
        yield from map("".join, islice(_with_parts_removed(value), 60))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        rounded = [type(value)(float(f"{value:.{digits}g}")) for digits in (1, 2, 4, 6)] if abs(value) < 1e15 else []
        for simpler in [type(value)(1), type(value)(-1), type(value)(2), *rounded]:
            if _complexity(simpler) < _complexity(value):
                yield simpler


def _complexity(number: float) -> tuple[int, int, float]:
    return len(repr(number).strip("-0.")), len(repr(number)), abs(number)
