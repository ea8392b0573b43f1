"""Lists the parts of a program that can be varied or simplified, and edits its argument lists and its statements."""

import ast
from collections.abc import Iterator, Sequence
from functools import cached_property

from checks.python.syntax import dotted_name
from checks.steps.compare.program import Program
from checks.steps.compare.source_text import SourceText, first_line

Container = ast.List | ast.Tuple | ast.Set | ast.Dict
# The first arguments of these say what a test replaces. Varying them would only break the test's own setup.
_PATCHING_CALLS = ("setattr", "delattr", "patch", "object", "setenv", "delenv", "skipif", "importorskip")


class Outline:
    def __init__(self, program: Program) -> None:
        """The program must be valid Python."""
        assert program.tree is not None
        self.program = program
        self.tree = program.tree
        self.text = SourceText(program.source)
        self.lines = program.source.split("\n")
        self.nodes = list(_variable_nodes(self.tree))

    @cached_property
    def literals(self) -> list[tuple[ast.expr, object]]:
        """Each constant with its value. A negative number is one constant, although `ast` makes two nodes of it."""
        literals: list[tuple[ast.expr, object]] = []
        for node in self.nodes:
            if isinstance(node, ast.Constant) and node.value is not ...:
                literals.append((node, node.value))
            elif _is_negative_number(node):
                literals.append((node, ast.literal_eval(node)))
        return literals

    @cached_property
    def calls(self) -> list[ast.Call]:
        return [node for node in self.nodes if isinstance(node, ast.Call)]

    @cached_property
    def containers(self) -> list[Container]:
        containers = [node for node in self.nodes if isinstance(node, Container)]
        return [node for node in containers if isinstance(node, ast.Dict | ast.Set) or isinstance(node.ctx, ast.Load)]

    @cached_property
    def statements(self) -> list[ast.stmt]:
        """Every statement, at any depth, that ends before the last line."""
        nodes = [node for node in ast.walk(self.tree) if isinstance(node, ast.stmt)]
        return [node for node in nodes if (node.end_lineno or 0) < len(self.lines)]

    def parts_of(self, node: ast.Call | Container) -> list[str]:
        """Return the source of each argument of a call, or of each item of a container."""
        if isinstance(node, ast.Call):
            return [*map(self.text.of, node.args), *map(self.text.of, node.keywords)]
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            return [(f"{self.text.of(key)}: " if key else "**") + self.text.of(value) for key, value in pairs]
        return [self.text.of(item) for item in node.elts]

    def with_parts(self, node: ast.Call | Container, parts: Sequence[str]) -> str:
        """Return the program's source, in which the call or container has these arguments or items."""
        joined = ", ".join(parts)
        if isinstance(node, ast.Call):
            source = f"{ast.unparse(ast.Call(node.func, [], []))[:-1]}{joined})"
        elif isinstance(node, ast.List):
            source = f"[{joined}]"
        elif isinstance(node, ast.Tuple):
            source = f"({joined},)" if len(parts) == 1 else f"({joined})"
        else:
            source = "set()" if isinstance(node, ast.Set) and not parts else f"{{{joined}}}"
        return self.text.with_replaced(node, source)

    def lines_of(self, statement: ast.stmt) -> slice:
        """Return the indexes into `lines` of a statement, including its decorators."""
        return slice(first_line(statement) - 1, statement.end_lineno)

    def with_lines(self, replaced: slice, new_lines: Sequence[str]) -> str:
        return "\n".join([*self.lines[: replaced.start], *new_lines, *self.lines[replaced.stop :]])


def _variable_nodes(node: ast.AST) -> Iterator[ast.expr]:
    """Yield the expressions under `node`, other than annotations, the parts of f-strings and the targets of patches."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.JoinedStr | ast.arg) or _is_negative_number(node):
        return
    if isinstance(node, ast.Call) and dotted_name(node).rpartition(".")[2] in _PATCHING_CALLS:
        children = list(node.args[2:])
    for child in children:
        if isinstance(node, ast.FunctionDef) and child is node.returns:
            continue
        if isinstance(child, ast.expr):
            yield child
        yield from _variable_nodes(child)


def _is_negative_number(node: ast.AST) -> bool:
    if not (isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)):
        return False
    return isinstance(node.operand, ast.Constant) and type(node.operand.value) in (int, float)
