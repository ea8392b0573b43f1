"""Helpers for the rules that work on syntax trees. A tree cannot leave its process, so these use our own Python."""

import ast
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from checks.core.change import ChangedFile
from checks.standalone.paddock_checks_extract import try_extract

MAX_PARSED_CHARACTERS = 2_000_000  # a syntax tree takes a few hundred times the memory of its source
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class ModuleChange:
    """The syntax trees of a changed file before and after. A file that was added or deleted has one empty tree."""

    file: ChangedFile
    old: ast.Module
    new: ast.Module

    def leaves_unchanged(self, old_lines: range, new_lines: range) -> bool:
        """Return whether the diff only moves these lines of the old version to those of the new version."""
        old_span = _span_among_kept_lines(old_lines, self.file.removed_lines)
        new_span = _span_among_kept_lines(new_lines, self._added_lines)
        return old_span == new_span and len(old_span) == len(old_lines) == len(new_lines)

    @cached_property
    def _added_lines(self) -> list[int]:
        return sorted(self.file.added_lines)

    def place_of_old(self, node: ast.stmt) -> tuple[str, int | None]:
        """Return the path and the line in the new version at which to report a statement of the old version."""
        if self.file.status == "deleted":
            return self.file.path, None
        return self.file.path, self.file.new_line_number(node.lineno)


def _span_among_kept_lines(lines: range, changed_lines: Sequence[int]) -> range:
    """Return the numbers that `lines` would have if the sorted `changed_lines` were taken out of the file."""
    return range(
        lines.start - bisect_left(changed_lines, lines.start), lines.stop - bisect_left(changed_lines, lines.stop)
    )


@lru_cache(maxsize=8)  # several steps read each changed file, and none of them edits the tree
def parse_module(source: str) -> ast.Module | None:
    """Return the syntax tree, or None if the source is too large, invalid, or written for a newer Python than ours."""
    if len(source) > MAX_PARSED_CHARACTERS:
        return None
    return try_extract(ast.parse, source)


def dotted_name(node: ast.AST) -> str:
    """Return `a.b.c` for the expression `a.b.c` or `a.b.c()`. For `f().b.c`, return only the trailing `b.c`."""
    if isinstance(node, ast.Call):
        node = node.func
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        parts.append(node.id)
    return ".".join(reversed(parts))


def walk_statements(tree: ast.AST) -> Iterator[ast.AST]:
    """Do what `ast.walk` does, but leave out expressions, which are most of a tree and hold no statement."""
    stack = [tree]
    while stack:
        node = stack.pop()
        yield node
        stack += (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))


def member_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements of a module or a class, including those under its `if`, `try` and `with` statements."""
    for node in body:
        yield node
        if isinstance(node, ast.With):
            yield from member_statements(node.body)
        elif isinstance(node, ast.If):
            yield from member_statements(node.body + node.orelse)
        elif isinstance(node, ast.Try):
            yield from member_statements(node.body + node.orelse + node.finalbody)
            for handler in node.handlers:
                yield from member_statements(handler.body)


def names_bound_by(node: ast.stmt) -> list[str]:
    """Return the names that a definition, an import or an assignment binds."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [node.name]
        case ast.Import() | ast.ImportFrom():
            return [(alias.asname or alias.name).partition(".")[0] for alias in node.names]
        case ast.Assign() | ast.AnnAssign():
            names = [child for child in ast.walk(node) if isinstance(child, ast.Name)]
            return [name.id for name in names if isinstance(name.ctx, ast.Store)]
    return []
