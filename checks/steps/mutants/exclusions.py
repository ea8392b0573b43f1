"""Decides which code is not worth mutating, because nobody would expect a test to check it.

That covers logging, error messages, assertions, timeouts, and what only a type checker reads.
"""

import ast
import re
from collections.abc import Iterator

from checks.python.syntax import dotted_name

# Matches the dotted name of a function that reports or waits, such as `self._logger.info` or `time.sleep`.
_EXCLUDED_CALL = re.compile(
    r"""
    (?:.*\.)? _?
    (?: (?:log|logger|logging|warnings|console|metrics)\..*
      | print | echo | warn\w* | sleep
      | gettext | ngettext | _
      | TypeVar | NewType
      | \w*(?:Error|Exception|Warning)
    )
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Matches the name of a variable, function or keyword argument, such as `__repr__`, `read_timeout` or `help`.
_EXCLUDED_NAME = re.compile(
    r"__(?:all|version|slots|repr|name)__|TYPE_CHECKING|.*(?:timeout|help(?!er)|stacklevel).*", re.IGNORECASE
)
_PRIVATE_CONSTANT = re.compile(r"_[A-Z][A-Z0-9_]*")  # such as `_MAX_SHOWN`
_EXCLUDED_AST_FIELDS = {"annotation", "returns", "decorator_list", "bases", "msg", "type_params"}


def nodes_to_mutate(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield every node of a syntax tree that is not excluded and is not inside an excluded node."""
    stack = [tree]
    while stack:
        node = stack.pop()
        if not _is_excluded(node):
            yield node
            stack += _children_to_mutate(node)


def _children_to_mutate(node: ast.AST) -> Iterator[ast.AST]:
    for field, value in ast.iter_fields(node):
        if field in _EXCLUDED_AST_FIELDS:
            continue
        if field == "keywords" and dotted_name(node) == "zip":
            continue  # `strict=True` is an assertion
        children = value if isinstance(value, list) else [value]
        yield from (child for child in children if isinstance(child, ast.AST))


def _is_excluded(node: ast.AST) -> bool:
    match node:
        case ast.Raise() | ast.Assert() | ast.JoinedStr() | ast.pattern():
            return True
        case ast.Call():
            return bool(_EXCLUDED_CALL.fullmatch(dotted_name(node)))
        case ast.Expr(value=ast.Call() as call):
            return _is_excluded(call)
        case ast.BinOp(left=left, right=right):  # an operator with a string operand builds a message
            return _is_string(left) or _is_string(right)
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            return _is_private_number(name, value) or _is_excluded_name(name)
        case ast.FunctionDef(name=name) | ast.keyword(arg=str(name)):
            return _is_excluded_name(name)
        case ast.If(test=ast.Name(id=name) | ast.Attribute(attr=name)):  # such as `if TYPE_CHECKING:`
            return _is_excluded_name(name)
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
            return True
    return False


def _is_excluded_name(name: str) -> bool:
    return bool(_EXCLUDED_NAME.fullmatch(name))


def _is_string(node: ast.expr) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def _is_private_number(name: str, value: ast.expr) -> bool:
    """Return whether an assignment looks like `_MAX_SHOWN = 20`. A test of it could only repeat the number."""
    is_integer = isinstance(value, ast.Constant) and type(value.value) is int  # `isinstance` would accept a `bool`
    return is_integer and bool(_PRIVATE_CONSTANT.fullmatch(name))
