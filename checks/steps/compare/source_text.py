"""Reads and replaces the text of syntax nodes, which leaves the rest of the source exactly as it was."""

import ast
from collections.abc import Iterable
from itertools import accumulate

Positioned = ast.expr | ast.stmt | ast.keyword


class SourceText:
    """Offsets count the UTF-8 bytes from the start of the source, because `ast` counts its columns in bytes."""

    def __init__(self, source: str) -> None:
        self._content = source.encode()
        self._line_starts = [0, *accumulate(len(line) + 1 for line in self._content.split(b"\n"))]

    def start(self, node: Positioned) -> int:
        return self._line_starts[node.lineno - 1] + node.col_offset

    def end(self, node: Positioned) -> int:
        assert node.end_lineno is not None and node.end_col_offset is not None
        return self._line_starts[node.end_lineno - 1] + node.end_col_offset

    def of(self, node: Positioned) -> str:
        return self._content[self.start(node) : self.end(node)].decode()

    def with_replaced(self, node: Positioned, text: str) -> str:
        return self.with_edits([(self.start(node), self.end(node), text)])

    def with_edits(self, edits: Iterable[tuple[int, int, str]]) -> str:
        """Apply edits, each a start, an end and a new text. They must be in order and must not overlap."""
        pieces = []
        position = 0
        for start, end, text in edits:
            pieces += [self._content[position:start].decode(), text]
            position = end
        return "".join(pieces) + self._content[position:].decode()


def first_line(statement: ast.stmt) -> int:
    """Return the line on which a statement starts, counting its decorators."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and statement.decorator_list:
        return statement.decorator_list[0].lineno
    return statement.lineno


def is_docstring(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def names_in(node: ast.AST) -> set[str]:
    """Return the variables that the code reads or writes."""
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def literal_value(source: str) -> object:
    """Return the value of a literal, or `Ellipsis` if the source is any other expression."""
    try:
        return ast.literal_eval(source)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return ...
