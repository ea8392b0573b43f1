"""One plausible mistake for each of some lines of Python."""

import ast
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from checks.python.syntax import dotted_name, parse_module

_COMPARISONS: dict[type[ast.cmpop], tuple[int, str]] = {
    **{ast.Lt: (0, "<="), ast.LtE: (0, "<"), ast.Gt: (0, ">="), ast.GtE: (0, ">")},
    **{ast.Eq: (5, "!="), ast.NotEq: (5, "=="), ast.Is: (5, "is not"), ast.IsNot: (5, "is")},
    **{ast.In: (5, "not in"), ast.NotIn: (5, "in")},
}
_OPERATORS: dict[type[ast.operator], str] = {
    **{ast.Add: "-", ast.Sub: "+", ast.Div: "*", ast.FloorDiv: "%", ast.Mod: "//", ast.Mult: "+"},
    **{ast.LShift: ">>", ast.RShift: "<<", ast.BitAnd: "|"},
}
_OPERATOR = re.compile(rb"\bis\s+not\b|\bnot\s+in\b|\b(?:is|in|and|or)\b|[-+*/%<>=!&]+")
_OPPOSITES = {"min": "max", "max": "min", "any": "all", "all": "any"}
_WRAPPERS = {"abs", "sorted", "reversed", "round", "copy", "deepcopy"}
_ADJUSTERS = {"strip", "lstrip", "rstrip", "lower", "upper", "casefold", "copy", "removeprefix", "removesuffix"}
# No test is expected to pin these: what is said, how long is waited, and what only a type checker reads.
_ARID_CALL = re.compile(
    r"(?:.*\.)?_?(?:(?:log|logger|logging|warnings|console|metrics)\..*|print|echo|warn\w*|sleep|gettext|ngettext|_|"
    r"TypeVar|NewType|\w*(?:Error|Exception|Warning))",
    re.IGNORECASE,
)
_ARID_FIELDS = {"annotation", "returns", "decorator_list", "bases", "msg", "type_params"}
_ARID_NAMES = re.compile(
    r"__(?:all|version|slots|repr|name)__|TYPE_CHECKING|.*(?:timeout|help(?!er)|stacklevel).*", re.IGNORECASE
)
_PRIVATE_CONSTANT = re.compile(r"_[A-Z][A-Z0-9_]*")
_LONE_RETURN = re.compile(r"\r(?!\n)")  # it ends a line for Python, and not for git


@dataclass(frozen=True)
class Mutation:
    line: int
    before: str
    after: str


@dataclass(frozen=True, order=True)
class _Edit:
    rank: int  # the lower, the more a survivor tells
    line: int
    start: int  # in bytes, as `ast` counts
    end: int
    text: bytes


def mutations(source: str, lines: Collection[int]) -> list[Mutation]:
    if _LONE_RETURN.search(source) or (tree := parse_module(source)) is None:
        return []
    rows, found = source.encode().split(b"\n"), dict[int, Mutation]()
    for edit in sorted(edit for node in _fertile(tree) for edit in _edits(node, rows) if edit.line in lines):
        row = rows[edit.line - 1]
        after = row[: edit.start] + edit.text + row[edit.end :]
        found.setdefault(edit.line, Mutation(edit.line, row.decode(), after.decode()))
    return [found[line] for line in sorted(found)]


def _fertile(tree: ast.AST) -> Iterator[ast.AST]:
    stack = [tree]
    while stack:
        if not _is_arid(node := stack.pop()):
            yield node
            for name, value in ast.iter_fields(node):
                if name == "keywords" and dotted_name(node) == "zip":  # `strict` is an assertion
                    continue
                children = value if isinstance(value, list) else [value]
                stack += [child for child in children if isinstance(child, ast.AST) and name not in _ARID_FIELDS]


def _is_arid(node: ast.AST) -> bool:
    match node:
        case ast.Raise() | ast.Assert() | ast.JoinedStr() | ast.pattern():
            return True
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=int() as value)) if (
            _PRIVATE_CONSTANT.fullmatch(name) and not isinstance(value, bool)
        ):
            return True  # a test could only restate it
        case ast.Call() | ast.Expr(value=ast.Call()):
            return bool(_ARID_CALL.fullmatch(dotted_name(node if isinstance(node, ast.Call) else node.value)))
        case ast.BinOp(left=left, right=right):  # it builds a text
            return any(isinstance(side, ast.JoinedStr) or _is_constant(side, str) for side in (left, right))
        case (
            ast.Assign(targets=[ast.Name(id=name)])
            | ast.FunctionDef(name=name)
            | ast.keyword(arg=str(name))
            | ast.If(
                test=ast.Name(id=name) | ast.Attribute(attr=name) | ast.Compare(left=ast.Name(id="__name__" as name))
            )
        ):
            return bool(_ARID_NAMES.fullmatch(name))
    return False


def _is_constant(node: ast.AST, kind: type) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is kind


def _edits(node: ast.AST, rows: list[bytes]) -> Iterator[_Edit]:
    def text(part: ast.expr) -> bytes:
        return rows[part.lineno - 1][part.col_offset : part.end_col_offset]

    def whole(rank: int, part: ast.expr | ast.stmt, new: bytes) -> Iterator[_Edit]:
        if part.lineno == part.end_lineno:
            yield _Edit(rank, part.lineno, part.col_offset, part.end_col_offset or 0, new)

    def enclosed(part: ast.expr) -> bytes:
        simple = isinstance(part, ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.Constant)
        return text(part) if simple else b"(" + text(part) + b")"

    def between(rank: int, left: ast.expr, right: ast.expr, new: str) -> Iterator[_Edit]:
        start = (left.end_col_offset or 0) if left.end_lineno == right.lineno else 0
        if match := _OPERATOR.search(rows[right.lineno - 1], start, right.col_offset):
            yield _Edit(rank, right.lineno, *match.span(), new.encode())

    match node:
        case ast.Compare(left=left, ops=[operator, *_], comparators=[right, *_]):
            rank, new = _COMPARISONS[type(operator)]
            yield from between(rank, left, right, new)
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub(), right=ast.Constant(value=1)):
            yield from whole(1, node, enclosed(left))
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            yield from whole(1, node, enclosed(right if isinstance(left, ast.Constant) else left))
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
            yield from between(2, left, right, _OPERATORS[type(operator)])
        case ast.AugAssign(target=target, op=ast.Add() | ast.Sub() | ast.Mult(), value=value):
            yield from between(2, target, value, "=")
        case ast.BoolOp(op=operator, values=[left, right, *_]):
            yield from between(2, left, right, "or" if isinstance(operator, ast.And) else "and")
        case ast.Call(func=ast.Name(id=name) as function) if name in _OPPOSITES:
            yield from whole(3, function, _OPPOSITES[name].encode())
        case ast.Call(func=ast.Name(id=name), args=[inner]) if name in _WRAPPERS:
            yield from whole(3, node, enclosed(inner))
        case ast.Call(func=ast.Attribute(value=inner, attr=name)) if (
            name in _ADJUSTERS and dotted_name(node) != "copy.copy"
        ):
            yield from whole(3, node, enclosed(inner))
        case ast.Expr(value=ast.Call() | ast.Await()) | ast.Break() | ast.Continue():
            yield from whole(3, node, b"pass")
        case ast.Constant(value=bool(value)):
            yield from whole(6, node, str(not value).encode())
        case ast.Constant(value=int(value)):
            yield from whole(4, node, str(value + 1).encode())
        case ast.UnaryOp(op=ast.Not() | ast.USub(), operand=inner):
            yield from whole(5, node, enclosed(inner))
        case ast.If(test=test) | ast.IfExp(test=test):
            yield from whole(7, test, b"not " + enclosed(test))
