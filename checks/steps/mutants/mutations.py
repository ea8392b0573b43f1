"""Chooses one plausible mistake, a mutation, for each given line of Python source."""

import ast
import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum, auto

from checks.python.syntax import dotted_name, parse_module
from checks.steps.mutants.exclusions import nodes_to_mutate

_BOUNDARY_SWAPS: dict[type[ast.cmpop], str] = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">"}
_NEGATED_COMPARISONS: dict[type[ast.cmpop], str] = {
    ast.Eq: "!=",
    ast.NotEq: "==",
    ast.Is: "is not",
    ast.IsNot: "is",
    ast.In: "not in",
    ast.NotIn: "in",
}
_OPERATOR_SWAPS: dict[type[ast.operator], str] = {
    ast.Add: "-",
    ast.Sub: "+",
    ast.Div: "*",
    ast.FloorDiv: "%",
    ast.Mod: "//",
    ast.LShift: ">>",
    ast.RShift: "<<",
    ast.BitAnd: "|",
}
_OPPOSITE_FUNCTIONS = {"min": "max", "max": "min", "any": "all", "all": "any"}
# These return a value like their input, so the code still runs if the call is replaced by that input.
_DROPPABLE_FUNCTIONS = {"abs", "sorted", "reversed", "round", "copy", "deepcopy"}
_DROPPABLE_METHODS = {"strip", "lstrip", "rstrip", "lower", "upper", "casefold", "copy", "removeprefix", "removesuffix"}

# Matches an operator, such as `not in` or `>=`. `ast` gives the positions of operands, but not those of operators.
_OPERATOR_TOKEN = re.compile(rb"\bis\s+not\b|\bnot\s+in\b|\b(?:is|in|and|or)\b|[-+*/%<>=!&]+")
_LONE_CARRIAGE_RETURN = re.compile(r"\r(?!\n)")


@dataclass(frozen=True)
class Mutation:
    line: int
    before: str
    """The whole text of the line."""
    after: str
    """The whole text of the line with the mistake."""


class _Priority(IntEnum):
    """The kinds of mutation. A line gets the first kind that applies, as a survivor of that kind says the most."""

    BOUNDARY = auto()  # `a < b` becomes `a <= b`
    DROPPED_OPERAND = auto()  # `n + 1` becomes `n`, and `a * b` becomes `a`
    SWAPPED_OPERATOR = auto()  # `a and b` becomes `a or b`
    CALL_OR_STATEMENT = auto()  # `min` becomes `max`, `text.strip()` becomes `text`, and `break` becomes `pass`
    OFF_BY_ONE = auto()  # `7` becomes `8`
    NEGATED_OPERATOR = auto()  # `a == b` becomes `a != b`, and `not a` becomes `a`
    FLIPPED_BOOLEAN = auto()  # `True` becomes `False`
    NEGATED_CONDITION = auto()  # `if a:` becomes `if not a:`


@dataclass(frozen=True, order=True)
class _Edit:
    """A replacement of part of one line. Columns are offsets in the line's UTF-8 bytes, as they are in `ast`."""

    priority: _Priority
    line: int
    start_column: int
    end_column: int
    replacement: bytes


def mutations(source: str, lines: Collection[int]) -> list[Mutation]:
    """Return one mutation for each of `lines` that can have one, in the order of the lines."""
    if _LONE_CARRIAGE_RETURN.search(source):
        return []  # it ends a line for Python but not for git, so their line numbers would disagree
    tree = parse_module(source)
    if tree is None:
        return []

    source_lines = source.encode().split(b"\n")
    editor = _Editor(source_lines)
    best_edits: dict[int, _Edit] = {}
    for node in nodes_to_mutate(tree):
        edit = editor.mutate(node)
        if edit and edit.line in lines:
            best_edits[edit.line] = min(edit, best_edits.get(edit.line, edit))

    chosen = []
    for line, edit in sorted(best_edits.items()):
        before = source_lines[line - 1]
        after = before[: edit.start_column] + edit.replacement + before[edit.end_column :]
        chosen.append(Mutation(line, before.decode(), after.decode()))
    return chosen


class _Editor:
    """Makes the edits for the nodes of one file. An edit never spans more than one line."""

    def __init__(self, source_lines: list[bytes]) -> None:
        self._source_lines = source_lines

    def mutate(self, node: ast.AST) -> _Edit | None:
        """Return the edit that puts a mistake in a node, or None if there is none for this kind of node."""
        match node:
            case ast.Compare(left=left, ops=[operator, *_], comparators=[right, *_]):
                if type(operator) in _BOUNDARY_SWAPS:
                    return self._swap_operator(_Priority.BOUNDARY, left, right, _BOUNDARY_SWAPS[type(operator)])
                negated = _NEGATED_COMPARISONS[type(operator)]
                return self._swap_operator(_Priority.NEGATED_OPERATOR, left, right, negated)
            case ast.BinOp():
                return self._mutate_arithmetic(node)
            case ast.AugAssign(target=target, op=ast.Add() | ast.Sub() | ast.Mult(), value=value):
                return self._swap_operator(_Priority.SWAPPED_OPERATOR, target, value, "=")
            case ast.BoolOp(op=operator, values=[left, right, *_]):
                opposite = "or" if isinstance(operator, ast.And) else "and"
                return self._swap_operator(_Priority.SWAPPED_OPERATOR, left, right, opposite)
            case ast.Call():
                return self._mutate_call(node)
            case ast.Expr(value=ast.Call() | ast.Await()) | ast.Break() | ast.Continue():
                return _replace_node(_Priority.CALL_OR_STATEMENT, node, b"pass")
            case ast.Constant(value=bool(value)):
                return _replace_node(_Priority.FLIPPED_BOOLEAN, node, str(not value).encode())
            case ast.Constant(value=int(value)):
                return _replace_node(_Priority.OFF_BY_ONE, node, str(value + 1).encode())
            case ast.UnaryOp(op=ast.Not() | ast.USub(), operand=operand):
                return _replace_node(_Priority.NEGATED_OPERATOR, node, self._source_of(operand))
            case ast.If(test=test) | ast.IfExp(test=test):
                return _replace_node(_Priority.NEGATED_CONDITION, test, b"not " + self._source_of(test))
        return None

    def _mutate_arithmetic(self, node: ast.BinOp) -> _Edit | None:
        match node:
            case ast.BinOp(op=ast.Add() | ast.Sub(), right=ast.Constant(value=1)):
                return _replace_node(_Priority.DROPPED_OPERAND, node, self._source_of(node.left))
            case ast.BinOp(op=ast.Mult()):
                kept_factor = node.right if isinstance(node.left, ast.Constant) else node.left
                return _replace_node(_Priority.DROPPED_OPERAND, node, self._source_of(kept_factor))
            case ast.BinOp(op=operator) if type(operator) in _OPERATOR_SWAPS:
                swapped = _OPERATOR_SWAPS[type(operator)]
                return self._swap_operator(_Priority.SWAPPED_OPERATOR, node.left, node.right, swapped)
        return None

    def _mutate_call(self, node: ast.Call) -> _Edit | None:
        match node:
            case ast.Call(func=ast.Name(id=name)) if name in _OPPOSITE_FUNCTIONS:
                return _replace_node(_Priority.CALL_OR_STATEMENT, node.func, _OPPOSITE_FUNCTIONS[name].encode())
            case ast.Call(func=ast.Name(id=name), args=[argument]) if name in _DROPPABLE_FUNCTIONS:
                return _replace_node(_Priority.CALL_OR_STATEMENT, node, self._source_of(argument))
            case ast.Call(func=ast.Attribute(value=receiver, attr=name)) if name in _DROPPABLE_METHODS:
                if dotted_name(node) != "copy.copy":  # there the receiver is a module, not the value that is copied
                    return _replace_node(_Priority.CALL_OR_STATEMENT, node, self._source_of(receiver))
        return None

    def _source_of(self, expression: ast.expr) -> bytes:
        """Return the text of a one-line expression, in parentheses if operator precedence could change its meaning."""
        text = self._source_lines[expression.lineno - 1][expression.col_offset : expression.end_col_offset]
        if isinstance(expression, ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.Constant):
            return text
        return b"(" + text + b")"

    def _swap_operator(self, priority: _Priority, left: ast.expr, right: ast.expr, operator: str) -> _Edit | None:
        """Return an edit of the operator between two operands, if it is on the same line as the right operand."""
        search_start = 0
        if left.end_lineno == right.lineno:
            search_start = left.end_col_offset or 0
        token = _OPERATOR_TOKEN.search(self._source_lines[right.lineno - 1], search_start, right.col_offset)
        if token is None:
            return None
        return _Edit(priority, right.lineno, token.start(), token.end(), operator.encode())


def _replace_node(priority: _Priority, node: ast.expr | ast.stmt, replacement: bytes) -> _Edit | None:
    if node.lineno != node.end_lineno:
        return None
    return _Edit(priority, node.lineno, node.col_offset, node.end_col_offset or 0, replacement)
