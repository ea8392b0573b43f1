"""Puts the values of variables where they are used, so that `args = [1, 2]; f(*args)` becomes `f(1, 2)`."""

import ast
from collections.abc import Collection

from checks.python.syntax import names_bound_by


def inline_values(statements: list[ast.stmt], names: Collection[str]) -> str:
    """Return the source of the statements, with those of `names` inlined that are assigned once and used once.

    A variable that holds a number or a string may be used any number of times. The statements are edited in place.
    """
    module = ast.Module(statements, [])
    for statement in statements[:-1]:
        if not (isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)):
            continue
        name = statement.targets[0].id
        if name not in names or len(statement.targets) > 1:
            continue
        uses = [node for node in ast.walk(module) if isinstance(node, ast.Name) and node.id == name]
        is_assigned_once = sum(not isinstance(use.ctx, ast.Load) for use in uses) == 1
        is_parameter_too = any(isinstance(node, ast.arg) and node.arg == name for node in ast.walk(module))
        may_repeat = isinstance(statement.value, ast.Constant)
        if is_assigned_once and not is_parameter_too and (len(uses) <= 2 or may_repeat):
            module.body = [other for other in module.body if other is not statement]
            _Inliner(name, statement.value).visit(module)
    return ast.unparse(module)


def assigned_names(statements: list[ast.stmt]) -> list[str]:
    return [name for node in statements if isinstance(node, ast.Assign) for name in names_bound_by(node)]


class _Inliner(ast.NodeTransformer):
    def __init__(self, name: str, value: ast.expr) -> None:
        self._name = name
        self._value = value

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._value if node.id == self._name else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        """Unpack the literal lists and dictionaries that follow `*` and `**`."""
        self.generic_visit(node)
        arguments = []
        for argument in node.args:
            if isinstance(argument, ast.Starred) and isinstance(argument.value, ast.List | ast.Tuple):
                arguments += argument.value.elts
            else:
                arguments.append(argument)
        keywords = []
        for keyword in node.keywords:
            keywords += _unpacked(keyword)
        return ast.Call(node.func, arguments, keywords)


def _unpacked(keyword: ast.keyword) -> list[ast.keyword]:
    if keyword.arg is not None or not isinstance(keyword.value, ast.Dict):
        return [keyword]
    keywords = []
    for key, value in zip(keyword.value.keys, keyword.value.values, strict=True):
        if not (isinstance(key, ast.Constant) and isinstance(key.value, str) and key.value.isidentifier()):
            return [keyword]
        keywords.append(ast.keyword(key.value, value))
    return keywords
