"""Names a test after what it calls and what is special about its input: `test_chunked_with_negative_n`."""

import ast
import re
from collections.abc import Callable, Collection, Sequence

from checks.standalone.paddock_checks_plugin.compare.protocol import RESULT, Outcome
from checks.steps.compare.inputs.call_sequences import snake_case
from checks.steps.compare.inputs.signatures import Parameter, callee_name
from checks.steps.compare.search.difference import Difference
from checks.steps.compare.source_text import literal_value

_MAX_NAME_LENGTH = 64
_MAX_DESCRIBED_ARGUMENTS = 2
_MAX_VALUE_IN_NAME = 16
_MIN_LARGE_NUMBER = 10**7
_FINAL_ATTRIBUTE = re.compile(r"\.(?P<name>[A-Za-z]\w*)$")
_TYPE_WORDS = {"iter": "iterator", "Path": "path", "Decimal": "decimal", "Fraction": "fraction"}
_CHARACTER_WORDS = {"\n": "line_break", "\r": "line_break", "\x00": "null", "\x1b": "escape_code", "\t": "tab"}

ArgumentsOf = Callable[[ast.Call], Sequence[tuple[ast.expr, Parameter | None]]]


def name_test(
    difference: Difference, expected: Outcome, function: str, arguments_of: ArgumentsOf, taken: Collection[str]
) -> str:
    """`function` is the dotted name of the changed function that the program reaches, or is empty."""
    program = difference.program
    assert program.tree is not None
    calls = [node for node in ast.walk(program.tree) if isinstance(node, ast.Call)]
    parts = [
        "test",
        _subject(function, [call for call in calls if any(item for _, item in arguments_of(call))] or calls),
    ]
    attribute = _FINAL_ATTRIBUTE.search(difference.key.replace(RESULT, program.expression))
    if expected.error:
        parts += ["raises", snake_case(expected.error.type_name)]
    elif attribute and _slug(attribute["name"]) not in parts[1]:
        parts.append(_slug(attribute["name"]))

    leaves = _arguments_in(program.tree, arguments_of)
    in_seed = {_key(*argument) for argument in _arguments_in(ast.parse(program.seed), arguments_of)}
    varied = [argument for argument in leaves if _key(*argument) not in in_seed]
    described = [_describe(node, parameter, program.seed) for node, parameter in varied or leaves]
    notable = [text for text, is_notable in described if is_notable]
    descriptions = list(dict.fromkeys(notable or [text for text, _ in described if text]))
    for count in range(min(len(descriptions), _MAX_DESCRIBED_ARGUMENTS), -1, -1):
        inputs = ["for" if expected.error else "with", "_and_".join(descriptions[:count])] if count else []
        name = "_".join([*parts, *inputs])
        if len(name) <= _MAX_NAME_LENGTH:
            break
    numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
    return name if name not in taken else next(candidate for candidate in numbered if candidate not in taken)


def _subject(function: str, calls: Sequence[ast.Call]) -> str:
    """A private function is no name for a test, so the call through which the test reaches it is used instead."""
    owner, _, name = function.rpartition(".")
    if owner and not owner.startswith("_") and (name.startswith("__") or not name.startswith("_")):
        return _slug(snake_case(owner) + ("" if name in ("__init__", "__new__", "__post_init__") else f"_{name}"))
    if name and not name.startswith("_") and not owner:
        return _slug(snake_case(name))
    return _slug(snake_case(callee_name(calls[0]) if calls else name)) or "result"


def _is_project_call(node: ast.expr, arguments_of: ArgumentsOf) -> bool:
    return isinstance(node, ast.Call) and any(parameter for _, parameter in arguments_of(node))


def _arguments_in(tree: ast.AST, arguments_of: ArgumentsOf) -> list[tuple[ast.expr, Parameter | None]]:
    """Return the arguments of all calls, other than those that are calls of the project themselves."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    arguments = [argument for call in calls for argument in arguments_of(call)]
    return [(node, parameter) for node, parameter in arguments if not _is_project_call(node, arguments_of)]


def _key(node: ast.expr, parameter: Parameter | None) -> tuple[str, str]:
    return parameter.name if parameter else "", ast.unparse(node)


def _describe(node: ast.expr, parameter: Parameter | None, seed: str) -> tuple[str, bool]:
    """Return words for one argument, such as `empty_items`, and whether they say more than its plain value."""
    name = _slug(parameter.name) if parameter else ""
    value = literal_value(ast.unparse(node))
    if isinstance(node, ast.Call) and callee_name(node) in _TYPE_WORDS and f"{callee_name(node)}(" not in seed:
        return _TYPE_WORDS[callee_name(node)], True
    if value is None or isinstance(value, bool):
        return name if value is True else f"{name}_{value}".lower().strip("_"), True
    if isinstance(value, str | bytes | list | tuple | dict) and not value:
        return f"empty_{name or type(value).__name__}", True
    if isinstance(value, str) and (special := _special_character(value, seed)):
        return f"{special}_in_{name}" if name else special, True
    if isinstance(value, int | float) and value <= 0:
        return f"{'negative' if value else 'zero'}_{name or 'number'}", True
    if isinstance(value, int | float) and value >= _MIN_LARGE_NUMBER:
        return f"large_{name or 'number'}", True
    if isinstance(value, float):
        return f"float_{name}".strip("_"), True
    is_short = isinstance(value, int | str) and len(str(value)) <= _MAX_VALUE_IN_NAME
    return f"{name}_{_slug(str(value))}".strip("_") if is_short else "", False


def _special_character(text: str, seed: str) -> str | None:
    for character, word in _CHARACTER_WORDS.items():
        if character in text and repr(character)[1:-1] not in seed:
            return word
    if not text.isascii():
        return "non_ascii"
    return "extra_space" if text != text.strip(" ") else None


def _slug(text: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", text.lower()))
