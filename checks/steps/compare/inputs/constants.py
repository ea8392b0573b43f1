"""Gathers the numbers and strings that the changed code and its description mention, a fuzzer's *dictionary*."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from checks.steps.compare.changed_code import ChangedCode, ModuleVersion
from checks.steps.compare.inputs.regex_samples import Pattern, parse_pattern

_MAX_STRING_LENGTH = 60
_CHANGED_LINE_WEIGHT = 3
# Splits a long string, such as a regular expression or a message, into words and single punctuation marks.
_TOKEN = re.compile(r"[^\W_]+|[^\w\s\\]")
# Matches 'text', "text" or `text` in prose.
_QUOTED = re.compile(r"(?<!\w)(['\"`])(?P<text>[^'\"`\n]{1,60})\1")
_NUMBER = re.compile(r"(?<![\w#.])-?\d{1,30}(?:\.\d+)?(?![\w.])")


@dataclass
class Constants:
    """A value is listed more often the more promising it is."""

    numbers: list[int | float] = field(default_factory=list)
    strings: list[str] = field(default_factory=list)
    patterns: list[Pattern] = field(default_factory=list)
    """The regular expressions on changed lines."""

    def add(self, value: object, weight: int = 1) -> None:
        if isinstance(value, bytes):
            value = value.decode("latin-1")
        if isinstance(value, str):
            tokens = list(dict.fromkeys(_TOKEN.findall(value)))
            is_short = 0 < len(value) <= _MAX_STRING_LENGTH
            self.strings += [value] * weight * is_short + tokens[:_MAX_STRING_LENGTH] * (len(tokens) > 1)
        elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300:
            self.numbers += [value] * weight


def gather_constants(code: ChangedCode, texts: Iterable[str]) -> Constants:
    constants = Constants()
    for module in code.head + code.base:
        for node in _constants_near_change(module):
            lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
            is_changed = not module.changed_lines.isdisjoint(lines)
            constants.add(node.value, _CHANGED_LINE_WEIGHT if is_changed else 1)
            if is_changed and isinstance(node.value, str) and (pattern := parse_pattern(node.value)):
                constants.patterns.append(pattern)
        for line_number, line in enumerate(module.source.split("\n"), start=1):
            if line_number in module.changed_lines and "#" in line:  # a comment often gives the input that failed
                _add_from_prose(constants, line.partition("#")[2])
    for text in texts:
        _add_from_prose(constants, text)
    return constants


def _add_from_prose(constants: Constants, text: str) -> None:
    for match in _QUOTED.finditer(text):
        constants.add(match["text"])
    for number in _NUMBER.findall(text):
        constants.add(float(number) if "." in number else int(number))


def _constants_near_change(module: ModuleVersion) -> Iterator[ast.Constant]:
    """Yield those of the changed functions, of the changed lines, and of the variables that those functions read."""
    roots: list[ast.AST] = list(module.functions.values())
    read_names = {node.id for root in roots for node in ast.walk(root) if isinstance(node, ast.Name)}
    classes = [node for node in module.tree.body if isinstance(node, ast.ClassDef)]
    for statement in [*module.tree.body, *(member for node in classes for member in node.body)]:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
            if ast.unparse(target) in read_names or not module.changed_lines.isdisjoint(lines):
                roots.append(statement)
    for root in roots:
        nodes = list(ast.walk(root))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        yield from (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
