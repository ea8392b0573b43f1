"""Rewrites the changed functions so that they report the values of their conditions and comparisons as they run."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from checks.python.encoding import source_encoding
from checks.python.syntax import FunctionNode
from checks.standalone.paddock_checks_extract import try_extract
from checks.steps.compare.changed_code import ModuleVersion
from checks.steps.compare.source_text import SourceText, first_line, is_docstring

_OBSERVE = "_paddock_observe"
_REACH = "_paddock_reach"
_IMPORT = f"from paddock_checks_plugin.compare.feedback import observe as {_OBSERVE}, reach as {_REACH}"


@dataclass(frozen=True)
class Site:
    """An expression that reports its value. Its number is its index in a list of sites."""

    path: str
    line: int
    function: str
    is_changed: bool


def instrument(module: ModuleVersion, sites: list[Site]) -> bytes:
    """Return the content of the instrumented file, and append its sites to `sites`."""
    text = SourceText(module.source)
    # An insertion is its offset, its order among those at the same offset, and its text.
    insertions: list[tuple[int, tuple[int, int], str]] = []
    for name, function in module.functions.items():
        for node, is_right_operand in _observed_expressions(function):
            start, end = text.start(node), text.end(node)
            flag = ", True" if is_right_operand else ""
            insertions.append((start, (1, -end), f"({_REACH}({len(sites)}) or {_OBSERVE}({len(sites)}, ("))
            insertions.append((end, (0, -start), f"){flag}))"))
            lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
            changed_lines = sorted(module.changed_lines.intersection(lines))
            sites.append(Site(module.path, (changed_lines or lines)[0], name, is_changed=bool(changed_lines)))

    source = module.source
    if insertions:
        lines_of_source = text.with_edits((at, at, new) for at, _, new in sorted(insertions)).split("\n")
        lines_of_source.insert(_lines_before_import(module.tree), _IMPORT)
        source = "\n".join(lines_of_source)
    if try_extract(ast.parse, source) is None:  # line ends that are lone carriage returns have misplaced the insertions
        source = module.source
    return source.encode(source_encoding(source.encode()), errors="backslashreplace")


def _lines_before_import(tree: ast.Module) -> int:
    """The import goes before the first statement that is neither the docstring nor an import from `__future__`."""
    for statement in tree.body:
        is_future_import = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
        if not is_docstring(statement) and not is_future_import:
            return first_line(statement) - 1
    return 0


def _observed_expressions(function: FunctionNode) -> Iterator[tuple[ast.expr, bool]]:
    """Yield each expression to observe, with whether it is the right operand of the one yielded just before it."""
    pending: list[ast.AST] = list(function.body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Compare):
            yield node.left, False
            yield from ((operand, True) for operand in node.comparators)
        else:
            yield from ((expression, False) for expression in _main_expressions(node))
        if not isinstance(node, ast.JoinedStr | ast.arg | ast.pattern):  # in these, a call is invalid or has no place
            pending += ast.iter_child_nodes(node)


def _main_expressions(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Expr(value=ast.Constant()):
            return []
        case ast.Expr() | ast.Return() | ast.Assign() | ast.AugAssign() | ast.AnnAssign():
            return [node.value] if node.value else []
        case ast.If() | ast.While() | ast.IfExp() | ast.Assert():
            return [node.test]
        case ast.For():
            return [node.iter]
        case ast.Raise():
            return [node.exc] if node.exc else []
        case ast.BoolOp():
            return node.values
        case ast.comprehension():
            return node.ifs
        case ast.Match():
            return [node.subject]
        case ast.withitem():
            return [node.context_expr]
    return []
