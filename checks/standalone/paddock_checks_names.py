"""Extracts how Python source code uses each name. An attribute counts by its last part: `a.b` is a use of `a` and `b`.

paddock_checks_extract.py explains where and how this module runs.
"""

from __future__ import annotations

import ast
from typing import NamedTuple


class NameUses(NamedTuple):
    called: list[str]
    imported: list[str]
    """The names that `from ... import` brings in without renaming them."""
    used_as_value: list[str]
    """The names that are used in any other way, such as being passed on, assigned, inspected or renamed."""
    defined: list[tuple[int, str]]
    """The line and the name of each function, class, assigned variable and assigned attribute of `self`."""


def extract_name_uses(source: str) -> NameUses:
    called, imported, used_as_value = set(), set(), set()
    defined = []
    callees: set[ast.AST] = set()
    for node in ast.walk(ast.parse(source)):  # a call is visited before its callee
        if isinstance(node, ast.Call):
            callees.add(node.func)
        elif isinstance(node, (ast.Name, ast.Attribute)):
            name = node.id if isinstance(node, ast.Name) else node.attr
            if node in callees:
                called.add(name)
            else:
                used_as_value.add(name)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            defined += _assigned_names(node)
        elif isinstance(node, ast.arg):
            used_as_value.add(node.arg)  # pytest passes the fixture of this name
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            defined.append((node.lineno, node.name))
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if alias.asname in (None, alias.name):
                    imported.add(alias.name)
                else:
                    used_as_value.add(alias.name)
    return NameUses(sorted(called), sorted(imported), sorted(used_as_value), defined)


def _assigned_names(node: ast.Assign | ast.AnnAssign) -> list[tuple[int, str]]:
    names = []
    for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
        if isinstance(target, ast.Name):
            names.append((target.lineno, target.id))
        elif isinstance(target, ast.Attribute) and isinstance(target.value, ast.Name) and target.value.id == "self":
            names.append((target.lineno, target.attr))
    return names
