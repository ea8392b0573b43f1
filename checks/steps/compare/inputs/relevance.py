"""Finds the identifiers on which the changed lines depend. Parameters with those names are varied the most."""

import ast
from collections.abc import Iterator

from checks.python.syntax import FunctionNode, names_bound_by
from checks.steps.compare.changed_code import ChangedCode, ModuleVersion

_WEIGHT_ON_CHANGED_LINE = 3


def relevant_names(code: ChangedCode) -> dict[str, int]:
    """Return a weight for each name, without its leading underscores, so that `self._size` stands for `size` too."""
    weights: dict[str, int] = {}
    for module in code.head + code.base:
        for function in module.functions.values():
            on_changed_lines = {name for name, line in _identifiers(function) if line in module.changed_lines}
            for name in _with_their_sources(on_changed_lines, function, module):
                weight = _WEIGHT_ON_CHANGED_LINE if name in on_changed_lines else 1
                weights[name.lstrip("_")] = max(weight, weights.get(name.lstrip("_"), 0))
    return weights


def _with_their_sources(names: set[str], function: FunctionNode, module: ModuleVersion) -> set[str]:
    """Add what these names are computed from, and what decides whether a changed line runs."""
    names = set(names)
    statements = [node for node in ast.walk(function) if isinstance(node, ast.stmt)]
    for statement in sorted(statements, key=lambda node: -node.lineno):
        lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
        if isinstance(statement, ast.If | ast.While | ast.For) and not module.changed_lines.isdisjoint(lines):
            header = statement.iter if isinstance(statement, ast.For) else statement.test
            names.update(name for name, _ in _identifiers(header))
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and not names.isdisjoint(names_bound_by(statement)):
            names.update(name for name, _ in _identifiers(statement))
    return names


def _identifiers(tree: ast.AST) -> Iterator[tuple[str, int]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            yield node.id, node.lineno
        elif isinstance(node, ast.Attribute):
            yield node.attr, node.end_lineno or node.lineno
        elif isinstance(node, ast.arg):
            yield node.arg, node.lineno
