"""Finds examples of use in doctests and in a pull request's text, and turns them into the source of seeds."""

import ast
import doctest
from collections.abc import Iterator, Mapping

from markdown_it import MarkdownIt

from checks.python.syntax import FunctionNode, member_statements
from checks.standalone.paddock_checks_extract import try_extract
from checks.steps.compare.changed_code import ChangedCode

_MAX_TEXT_CHARACTERS = 20_000
_MAX_STATEMENTS = 20


def doctest_examples(code: ChangedCode) -> Iterator[str]:
    """Yield the examples of each docstring in a changed module that belongs to, or names, a changed function."""
    names = {part for name in code.function_names for part in name.split(".")} | code.changed_names
    for module in code.head:
        for node in _documented_nodes(module.tree):
            docstring = ast.get_docstring(node) or ""
            is_related = not isinstance(node, ast.Module) and node.name in names
            if ">>>" in docstring and (is_related or any(name in docstring for name in names)):
                yield _without_prompts(docstring)


def text_examples(markdown: str) -> Iterator[str]:
    """Yield each code block and each code span."""
    for token in MarkdownIt().parse(markdown[:_MAX_TEXT_CHARACTERS]):
        for part in [token, *(token.children or [])]:
            if part.type in ("fence", "code_block", "code_inline"):
                yield _without_prompts(part.content) if ">>>" in part.content else part.content


def seed_sources(example: str, spellings: Mapping[str, str]) -> Iterator[str]:
    """Yield a program for each statement that computes something. `spellings` renames the project's functions."""
    tree = try_extract(ast.parse, example)
    earlier: list[ast.stmt] = []
    for statement in tree.body[:_MAX_STATEMENTS] if tree else []:
        statement = _Respeller(spellings).visit(statement)
        expression = _expression_of(statement)
        if expression is not None and not isinstance(expression, ast.Constant):
            yield "\n".join(map(ast.unparse, [*earlier, expression]))
        if not isinstance(statement, ast.Assert) and not _imports_only(statement, spellings):
            earlier.append(statement)


def _expression_of(statement: ast.stmt) -> ast.expr | None:
    if isinstance(statement, ast.Assert):
        return statement.test.left if isinstance(statement.test, ast.Compare) else statement.test
    if not isinstance(statement, ast.Expr | ast.Assign):
        return None
    value = statement.value
    if isinstance(value, ast.Call) and ast.unparse(value.func) == "print" and len(value.args) == 1:
        return None if isinstance(value.args[0], ast.Starred) else value.args[0]
    return value


def _imports_only(statement: ast.stmt, names: Mapping[str, str]) -> bool:
    """Return whether this is an import that the host's own spelling replaces. A function cannot import `*` at all."""
    if not isinstance(statement, ast.ImportFrom):
        return False
    return all(alias.name == "*" or (alias.name in names and not alias.asname) for alias in statement.names)


def _documented_nodes(tree: ast.Module) -> Iterator[ast.Module | ast.ClassDef | FunctionNode]:
    yield tree
    for node in member_statements(tree.body):
        if isinstance(node, ast.ClassDef | FunctionNode):
            yield node
        if isinstance(node, ast.ClassDef):
            yield from (member for member in node.body if isinstance(member, FunctionNode))


def _without_prompts(text: str) -> str:
    try:
        return "".join(example.source for example in doctest.DocTestParser().get_examples(text))
    except ValueError:  # its indentation is inconsistent
        return ""


class _Respeller(ast.NodeTransformer):
    def __init__(self, spellings: Mapping[str, str]) -> None:
        self._spellings = spellings

    def visit_Name(self, node: ast.Name) -> ast.Name:
        is_read = isinstance(node.ctx, ast.Load)
        return ast.Name(self._spellings.get(node.id, node.id), node.ctx) if is_read else node
