"""Describes the public API of one module as griffe objects, so that griffe can compare two versions of it.

The bot analyses untrusted pull requests, so the project's code must never be imported. This module therefore does not
use griffe's loader, which can import modules. It only passes griffe's visitor a syntax tree that is already parsed.
"""

import ast
from pathlib import Path

import griffe

from checks.python.syntax import FunctionNode, dotted_name, member_statements, names_bound_by

POSITIONAL_KINDS = (griffe.ParameterKind.positional_only, griffe.ParameterKind.positional_or_keyword)
_MIN_CONSTANT_LENGTH = 3  # a shorter name in capitals, such as `T` or `KB`, is usually a local shorthand


class PublicApi:
    """One version of one module. Imports and base classes are not followed into other modules."""

    def __init__(self, module_name: str, path: str, tree: ast.Module) -> None:
        self._is_package = Path(path).name == "__init__.py"
        self._statements: dict[str, ast.stmt] = {}

        visitor = griffe.Visitor(module_name, Path(path), code="", extensions=griffe.Extensions())
        with griffe.logger.disable():  # griffe would log every annotation that it cannot read
            visitor.visit(tree)
        self.module = visitor.current.module
        self._prepare_members(self.module, tree)

    @property
    def has_public_names(self) -> bool:
        return any(member.is_public for member in self.module.members.values())

    def name_in_module(self, member: griffe.Object) -> str:
        """Return a member's dotted name without the module, such as `Pool.free`."""
        return member.path.removeprefix(f"{self.module.path}.")

    def statement_of(self, member: griffe.Object) -> ast.stmt:
        """Return the statement that defines a member of the module or of one of its classes."""
        return self._statements[member.path]

    def _prepare_members(self, scope: griffe.Module | griffe.Class, scope_node: ast.Module | ast.ClassDef) -> None:
        """Give a module or a class one member for each name that its own statements bind, and mark the public ones."""
        statements = {}
        for statement in member_statements(scope_node.body):
            for name in names_bound_by(statement):
                statements[name] = statement

        members: dict[str, griffe.Object | griffe.Alias] = {}
        for name, statement in statements.items():
            member = scope.members.get(name)
            if isinstance(member, griffe.Class) and isinstance(statement, ast.ClassDef):
                self._prepare_members(member, statement)
            elif isinstance(member, griffe.Function) and isinstance(statement, FunctionNode):
                _remove_self_parameter(member, scope)
            else:
                # For a variable, a property or an import, it only matters whether the name still exists.
                member = griffe.Attribute(name, parent=scope)
            has_dunder_all = isinstance(scope, griffe.Module) and scope.exports is not None
            if not has_dunder_all:
                member.public = self._is_public_by_convention(name, statement)
            elif not scope.exports:
                member.public = False  # griffe follows `__all__`, but it treats an empty one as absent
            members[name] = member
            self._statements[member.path] = statement
        scope.members = members

    def _is_public_by_convention(self, name: str, statement: ast.stmt) -> bool:
        """Return whether other projects are likely to use a name, in a class or in a module without `__all__`.

        This differs from griffe's default, which would report every variable and every special method, and would
        miss the names that a package re-exports from its submodules.
        """
        if name.startswith("_"):
            return name == "__init__"
        if isinstance(statement, ast.Import):
            return False
        if isinstance(statement, ast.ImportFrom):
            is_relative_import = statement.level > 0
            return self._is_package and is_relative_import and name != "*"
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            is_type_variable = any("TypeVar" in dotted_name(node) for node in ast.walk(statement))
            return name.isupper() and len(name) >= _MIN_CONSTANT_LENGTH and not is_type_variable
        return True


def _remove_self_parameter(function: griffe.Function, scope: griffe.Module | griffe.Class) -> None:
    """Remove a method's `self` or `cls`. Callers never pass it, so a method can become static without harm."""
    if not isinstance(scope, griffe.Class) or "staticmethod" in function.labels:
        return
    parameters = list(function.parameters)
    if parameters and parameters[0].kind in POSITIONAL_KINDS:
        function.parameters = griffe.Parameters(*parameters[1:])
