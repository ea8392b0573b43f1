"""What the rules that read Python's syntax tree share."""

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from checks.core.change import ChangedFile

MAX_PARSED_CHARACTERS = 2_000_000
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class ModuleChange:
    """A changed file before and after. One that came or went is empty on the other side."""

    file: ChangedFile
    old: ast.Module
    new: ast.Module

    def place_of_old(self, node: ast.stmt) -> tuple[str, int | None]:
        return self.file.path, None if self.file.status == "deleted" else self.file.new_line_number(node.lineno)


def parse_module(source: str) -> ast.Module | None:
    """None for a syntax error, and so for syntax that is newer than our own Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source) if len(source) <= MAX_PARSED_CHARACTERS else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def dotted_name(node: ast.AST) -> str:
    """The dotted name that a call or a decorator starts with, as far as it is one."""
    node, parts = node.func if isinstance(node, ast.Call) else node, []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join(reversed([*parts, node.id] if isinstance(node, ast.Name) else parts))


def member_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of a module or a class, with those under its `if`, `try` and `with`."""
    for node in body:
        yield node
        if isinstance(node, ast.If | ast.Try | ast.With):
            blocks = [value for name, value in ast.iter_fields(node) if name in ("body", "orelse", "finalbody")]
            blocks += [handler.body for handler in node.handlers] if isinstance(node, ast.Try) else []
            yield from (inner for block in blocks for inner in member_statements(block))


def names_bound_by(node: ast.stmt) -> list[str]:
    """The names that one such statement defines."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [node.name]
        case ast.Import() | ast.ImportFrom():
            return [(alias.asname or alias.name).partition(".")[0] for alias in node.names]
        case ast.Assign() | ast.AnnAssign():
            names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
            return [name.id for name in names if isinstance(name.ctx, ast.Store)]
    return []
