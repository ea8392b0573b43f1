"""Extracts the functions, classes and statements of Python source code, with their line numbers.

paddock_checks_extract.py explains where and how this module runs.
"""

from __future__ import annotations

import ast
import io
import tokenize
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

StatementKind = Literal["decorator", "header", "import", "star-import", "string", "other"]

_KINDS_BY_FIRST_TOKEN: dict[str, StatementKind] = {
    "@": "decorator",
    "def": "header",
    "class": "header",
    "import": "import",
    "from": "import",
}
_LAYOUT_TOKENS = {tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER}


class Definition(NamedTuple):
    """A function or a class. Whatever is defined inside a function counts as a part of that function."""

    name: str
    """The name with the enclosing classes, such as `Pool.free`."""
    kind: Literal["function", "class"]
    first_line: int
    """The line of the first decorator, or else of the `def` or `class`."""
    body_line: int
    """The first line of the body. It lies past `last_line` if the body is on the header's line: `def f(): pass`."""
    last_line: int
    is_indented: bool
    has_side_effects: bool
    """Whether defining it can do more than bind a name. That is assumed of every class."""


class Statement(NamedTuple):
    """A logical line: a simple statement, a decorator, or the header of a compound statement."""

    lines: list[int]
    """The lines that hold its code. Blank lines and comments between its brackets are not among them."""
    kind: StatementKind
    """A "header" is that of a function or class, and a "string" is a string that stands alone, such as a docstring."""
    code: str
    """The text of those lines, without comments."""


def extract_definitions(source: str) -> list[Definition]:
    """Return the functions and classes in source order, so that a class comes before its methods."""
    return list(_definitions_in(_parse(source), "", source.split("\n")))


def extract_statements(source: str) -> list[Statement]:
    _parse(source)  # before Python 3.12, `tokenize` misreads newer syntax where the parser rejects it
    return tokenize_statements(source)


def tokenize_statements(source: str) -> list[Statement]:
    """Return the logical lines that `tokenize` finds. Raise SyntaxError if it cannot read the source."""
    source = source.replace("\r\n", "\n")
    code_lines = source.split("\n")
    statements = []
    tokens: list[tokenize.TokenInfo] = []
    try:
        for token in tokenize.generate_tokens(io.StringIO(source + "\n").readline):
            if token.type == tokenize.ERRORTOKEN and not _is_part_of_name(token):
                raise SyntaxError(f"unexpected {token.string!r} on line {token.start[0]}")
            if token.type == tokenize.COMMENT:
                line, column = token.start
                code_lines[line - 1] = code_lines[line - 1][:column]
            elif token.type == tokenize.NEWLINE:
                if tokens:
                    statements.append(_statement_from(tokens, code_lines))
                tokens = []
            elif token.type not in _LAYOUT_TOKENS:
                tokens.append(token)
    except tokenize.TokenError as error:
        raise SyntaxError(str(error)) from None
    return statements


@lru_cache(maxsize=2)  # the definitions and the statements of a file are usually extracted together
def _parse(source: str) -> ast.Module:
    if "\r" in source.replace("\r\n", ""):
        raise ValueError("a lone carriage return ends a line for Python but not for git, so their line numbers differ")
    return ast.parse(source)


def _is_part_of_name(token: tokenize.TokenInfo) -> bool:
    """Before Python 3.12, `tokenize` rejects some characters that are valid in a name, such as combining marks."""
    return f"x{token.string}".isidentifier()


def _statement_from(tokens: list[tokenize.TokenInfo], code_lines: list[str]) -> Statement:
    lines = set()
    lines_ending_in_string: set[int] = set()
    for token in tokens:
        first_line, last_line = token.start[0], token.end[0]
        lines.add(last_line)
        if first_line != last_line:
            lines_ending_in_string.update(range(first_line, last_line))
    ordered_lines = sorted(lines | lines_ending_in_string)

    code = []
    for line in ordered_lines:
        text = code_lines[line - 1]
        code.append(text if line in lines_ending_in_string else text.rstrip())  # in a string, whitespace is content
    return Statement(ordered_lines, _kind_of(tokens), "\n".join(code))


def _kind_of(tokens: list[tokenize.TokenInfo]) -> StatementKind:
    words = [token.string for token in tokens]
    if words[-2:] == ["import", "*"]:
        return "star-import"
    if words[:2] == ["async", "def"]:
        return "header"
    if all(map(_is_plain_string, tokens)):
        return "string"
    return _KINDS_BY_FIRST_TOKEN.get(words[0], "other")


def _is_plain_string(token: tokenize.TokenInfo) -> bool:
    """Return whether the token is a string literal other than bytes or an f-string."""
    return token.type == tokenize.STRING and token.string.lstrip("rRuU").startswith(("'", '"'))


def _definitions_in(parent: ast.AST, prefix: str, source_lines: list[str]) -> Iterator[Definition]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield _definition_from(node, prefix, source_lines)
            if isinstance(node, ast.ClassDef):
                yield from _definitions_in(node, f"{prefix}{node.name}.", source_lines)
        elif not isinstance(node, ast.expr):  # an `if`, a `try` or the like may hold definitions
            yield from _definitions_in(node, prefix, source_lines)


def _definition_from(
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, prefix: str, source_lines: list[str]
) -> Definition:
    last_line = node.end_lineno or node.lineno
    body_start = node.body[0]
    before_body = source_lines[body_start.lineno - 1][: body_start.col_offset]
    body_is_inline = bool(before_body.strip())
    return Definition(
        name=prefix + node.name,
        kind="class" if isinstance(node, ast.ClassDef) else "function",
        first_line=_first_line(node),
        body_line=last_line + 1 if body_is_inline else _first_line(body_start),
        last_line=last_line,
        is_indented=node.col_offset > 0,
        has_side_effects=isinstance(node, ast.ClassDef) or _has_side_effects(node, body_is_inline),
    )


def _first_line(node: ast.stmt) -> int:
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)) and node.decorator_list:
        return node.decorator_list[0].lineno
    return node.lineno


def _has_side_effects(function: ast.FunctionDef | ast.AsyncFunctionDef, body_is_inline: bool) -> bool:
    """Return whether the function is handed to a decorator or used implicitly, or whether its header runs code."""
    if function.decorator_list or function.name.startswith("__"):
        return True
    header: list[ast.AST] = [function.args]
    if function.returns:
        header.append(function.returns)
    if body_is_inline:
        header += function.body
    return any(map(_runs_code, header))


def _runs_code(tree: ast.AST) -> bool:
    return any(isinstance(node, (ast.Call, ast.NamedExpr)) for node in ast.walk(tree))
