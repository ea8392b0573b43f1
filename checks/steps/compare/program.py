"""A generated input: a few statements that end in an expression."""

import ast
from dataclasses import dataclass, replace
from functools import cached_property
from textwrap import indent

from checks.python.units import words_in
from checks.standalone.paddock_checks_extract import try_extract
from checks.standalone.paddock_checks_plugin.compare.protocol import PROGRAM_FUNCTION, RESULT, RESULT_FUNCTION
from checks.steps.compare.host import Host

INDENT = "    "


@dataclass(frozen=True)
class Program:
    host: Host
    source: str
    """The statements. The last line is an expression, which may be indented inside `with` statements."""
    seed: str
    """The source of the seed from which this program descends."""
    guesses: frozenset[str] = frozenset()
    """The parameters that were given a type which neither the tests nor an annotation suggest. An empty string stands
    for such a value in any other place."""

    @classmethod
    def of(cls, host: Host, source: str) -> "Program":
        """Return a seed."""
        return cls(host, source, source)

    @cached_property
    def tree(self) -> ast.Module | None:
        """None if an edit has made the source invalid."""
        return try_extract(ast.parse, self.source)

    @property
    def keeps_types(self) -> bool:
        return not self.guesses

    @property
    def setup(self) -> str:
        """The lines before the last, each with its line feed."""
        return self.source[: self.source.rfind("\n") + 1]

    @property
    def last_indent(self) -> str:
        last_line = self.source.rpartition("\n")[2]
        return last_line[: len(last_line) - len(last_line.lstrip())]

    @property
    def expression(self) -> str:
        return self.source.rpartition("\n")[2].lstrip()

    @cached_property
    def parameters(self) -> list[ast.arg]:
        """Those of the host's parameters that the program needs."""
        needed = self.host.required_parameters | words_in(self.source) if self.host.parameters else set()
        return [parameter for parameter in self.host.parameters if parameter.arg in needed]

    @property
    def fixtures(self) -> list[str]:
        return [parameter.arg for parameter in self.parameters if parameter.arg in self.host.description.fixtures]

    def with_source(self, source: str, keeps_types: bool = True, parameter: str | None = None) -> "Program":
        """Return an edited program. `parameter` is the one whose whole argument the edit has replaced, if any."""
        guesses = self.guesses - {parameter} if keeps_types else self.guesses | {parameter or ""}
        return replace(self, source=source, guesses=guesses)

    def with_guesses(self, guesses: frozenset[str]) -> "Program":
        return replace(self, guesses=guesses)

    def with_last_lines(self, *lines: str) -> str:
        """Return the source with these lines in place of the last one."""
        return self.setup + "\n".join(self.last_indent + line for line in lines)

    def applied(self, accessor: str) -> str:
        """Return the expression that applies an accessor, such as `{}.name`, to the last expression."""
        is_followed = not accessor.partition(RESULT)[2].startswith((")", ",")) and accessor != RESULT
        return accessor.replace(RESULT, as_operand(self.expression) if is_followed else self.expression, 1)

    def code(self) -> str:
        """Return the definition of the function that runs the program."""
        names = ["self"] * bool(self.host.class_node) + [parameter.arg for parameter in self.parameters]
        header = [f"@{decorator}" for decorator in self.host.decorators]
        header.append(f"def {PROGRAM_FUNCTION}({', '.join(names)}):")
        body = self.with_last_lines(f"{RESULT_FUNCTION}(lambda: ({self.expression}), locals())")
        return "\n".join([*header, indent(body, INDENT)])

    def is_last_line(self, code_line: int) -> bool:
        return self._source_line(code_line) == self.source.count("\n") + 1

    def ending_at(self, code_line: int) -> "Program | None":
        """Return the program that ends in the expression of the statement at this line of `code`, if it has one."""
        line = self._source_line(code_line)
        statements = self.tree.body if self.tree else []
        while statement := next((node for node in statements if line <= (node.end_lineno or 0)), None):
            if not isinstance(statement, ast.With) or line == statement.lineno:
                break
            statements = statement.body
        if isinstance(statement, ast.With):
            expression = statement.items[-1].context_expr
        elif isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign) and statement.value:
            expression = statement.value
        else:
            return None
        earlier_lines = self.source.split("\n")[: statement.lineno - 1]
        return self.with_source("\n".join([*earlier_lines, " " * statement.col_offset + ast.unparse(expression)]))

    def _source_line(self, code_line: int) -> int:
        return code_line - len(self.host.decorators) - 1


def as_operand(expression: str) -> str:
    """Put brackets around an expression if an operator, a dot or an index after it would otherwise split it."""
    tree = try_extract(ast.parse, expression)
    node = tree.body[0].value if tree and isinstance(tree.body[0], ast.Expr) else None
    is_atom = isinstance(node, ast.Call | ast.Name | ast.Attribute | ast.Subscript | ast.List | ast.ListComp | ast.Dict)
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
    return expression if is_atom or is_text else f"({expression})"
