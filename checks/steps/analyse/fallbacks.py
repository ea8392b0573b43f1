"""The rule `code-fallback`: new code carries on with a made-up value when it should have failed.

A fallback is one of two things:

- `getattr(obj, "name", LITERAL)` whose result decides a branch. If the attribute is misspelled or absent, the program
  takes the wrong branch and raises no error.
- An `except` clause or a `contextlib.suppress` that discards an unexpected exception without logging it.
"""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from checks.core.change import ChangedFile
from checks.core.observation import Observation
from checks.python.syntax import FunctionNode, ModuleChange, dotted_name
from checks.steps.analyse.moved_lines import moved_lines

# Catching one of these and carrying on is normal control flow in Python, such as testing whether a key exists.
_CONTROL_FLOW_EXCEPTIONS = {
    "BrokenPipeError",
    "CancelledError",
    "EOFError",
    "Empty",
    "FileExistsError",
    "FileNotFoundError",
    "GeneratorExit",
    "ImportError",
    "IndexError",
    "KeyError",
    "KeyboardInterrupt",
    "LookupError",
    "ModuleNotFoundError",
    "ProcessLookupError",
    "StopAsyncIteration",
    "StopIteration",
}
_CATCH_ALL_EXCEPTIONS = {"Exception", "BaseException"}
# The attributes of these modules depend on the platform, so `getattr(os, "fork", None)` is the right way to ask.
_PLATFORM_MODULES = {"sys", "os", "signal", "socket"}


@dataclass(frozen=True)
class _Fallback:
    case: Literal["default", "swallowed"]
    file: ChangedFile
    lines: Sequence[int]
    code: str
    """The code that the finding quotes, such as `getattr(config, 'window', None)` or `except ValueError`."""
    key_without_object: str
    """What stays the same if the first argument of `getattr` is renamed."""
    key_without_attribute: str
    """What stays the same if the attribute is renamed."""

    @property
    def added_lines(self) -> list[int]:
        return [line for line in self.lines if line in self.file.added_lines]


# The ways to recognise an old fallback in the new code, from the strictest to the loosest.
_MATCH_KEYS: Sequence[Callable[[_Fallback], str]] = (
    lambda fallback: fallback.code,
    lambda fallback: fallback.key_without_object,
    lambda fallback: fallback.key_without_attribute,
)


def find_new_fallbacks(changes: Sequence[ModuleChange]) -> Iterator[Observation]:
    """Report the fallbacks that the change adds. A fallback is not new if it was moved or a name in it was changed."""
    old: list[_Fallback] = []
    new: list[_Fallback] = []
    for change in changes:
        old += _fallbacks_in(change.old, change.file)
        new += _fallbacks_in(change.new, change.file)
    old_code = {fallback.code for fallback in old}

    # Fallbacks on unchanged lines are matched first, so that of two equal ones, the added one is left over.
    new.sort(key=lambda fallback: bool(fallback.added_lines))
    for key in _MATCH_KEYS:
        old, new = _remove_matching_pairs(old, new, key)
    if not new:
        return

    moved = moved_lines(change.file for change in changes)
    for fallback in new:
        if not fallback.added_lines:
            continue
        path = fallback.file.path
        line = fallback.added_lines[0]
        is_copy_of_moved_code = fallback.code in old_code and (path, line) in moved
        if not is_copy_of_moved_code:
            yield Observation("code-fallback", {"what": fallback.code}, fallback.case, path, line)


def _remove_matching_pairs(
    old: list[_Fallback], new: list[_Fallback], key: Callable[[_Fallback], str]
) -> tuple[list[_Fallback], list[_Fallback]]:
    """Pair each old fallback with one new fallback that has the same key, and return the unpaired old and new ones."""
    old_by_key = defaultdict(list)
    for fallback in old:
        old_by_key[key(fallback)].append(fallback)

    unpaired_new = []
    for fallback in new:
        candidates = old_by_key[key(fallback)]
        if candidates:
            candidates.pop()
        else:
            unpaired_new.append(fallback)

    unpaired_old = []
    for candidates in old_by_key.values():
        unpaired_old += candidates
    return unpaired_old, unpaired_new


def _fallbacks_in(tree: ast.Module, file: ChangedFile) -> list[_Fallback]:
    getattr_calls: list[ast.Call] = []
    swallowed = []
    for node in ast.walk(tree):
        if isinstance(node, FunctionNode | ast.Module):
            getattr_calls += _getattr_calls_in_conditions(node)
        elif isinstance(node, ast.ExceptHandler) and _swallows_exception(node):
            code = f"except {', '.join(_caught_types(node))}".strip()
            lines = [node.lineno, node.body[0].lineno]
            swallowed.append(_swallowed_exception(file, lines, code, _caught_class_names(node)))
        elif isinstance(node, ast.Call) and dotted_name(node).endswith("suppress"):
            exceptions = {dotted_name(argument) for argument in node.args}
            if exceptions & _CATCH_ALL_EXCEPTIONS:
                swallowed.append(_swallowed_exception(file, [node.lineno], ast.unparse(node), exceptions))
    # A call can be found more than once, for example in a function that is defined under an `if`.
    defaults = [_getattr_default(file, call) for call in dict.fromkeys(getattr_calls)]
    return defaults + swallowed


def _getattr_default(file: ChangedFile, call: ast.Call) -> _Fallback:
    target, attribute, default = (ast.unparse(argument) for argument in call.args)
    return _Fallback(
        "default",
        file,
        [call.lineno],
        ast.unparse(call),
        key_without_object=f"{attribute} or {default}",
        key_without_attribute=f"{target} or {default}",
    )


def _swallowed_exception(file: ChangedFile, lines: Sequence[int], code: str, exceptions: set[str]) -> _Fallback:
    # The key is only what is caught, so that rewriting `except: pass` as `suppress(Exception)` is not a new fallback.
    caught = "Exception" if exceptions & _CATCH_ALL_EXCEPTIONS else ", ".join(sorted(exceptions))
    return _Fallback("swallowed", file, lines, code, key_without_object=caught, key_without_attribute=caught)


def _getattr_calls_in_conditions(scope: FunctionNode | ast.Module) -> Iterator[ast.Call]:
    """Yield the `getattr` calls with a literal default that a condition tests, directly or through a variable."""
    nodes: list[ast.AST] = []
    for statement in scope.body:
        if not isinstance(statement, FunctionNode | ast.ClassDef):
            nodes += ast.walk(statement)

    condition_nodes: list[ast.AST] = []
    for node in nodes:
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            condition_nodes += ast.walk(node.test)
        elif isinstance(node, ast.comprehension):
            for condition in node.ifs:
                condition_nodes += ast.walk(condition)

    tested_variables = {dotted_name(node) for node in condition_nodes if isinstance(node, ast.Name | ast.Attribute)}
    for node in nodes:
        match node:
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                if dotted_name(target) in tested_variables:
                    condition_nodes += ast.walk(value)

    for node in condition_nodes:
        match node:
            case ast.Call(func=ast.Name(id="getattr"), args=[target, ast.Constant(value=str(attribute)), default]):
                is_feature_test = attribute.startswith("__") or dotted_name(target) in _PLATFORM_MODULES
                if not is_feature_test and _is_literal(default):
                    yield node


def _caught_types(handler: ast.ExceptHandler) -> list[str]:
    """Return the exception types as they are written, such as `queue.Empty`. A bare `except:` has none."""
    if handler.type is None:
        return []
    if isinstance(handler.type, ast.Tuple):
        return [dotted_name(element) for element in handler.type.elts]
    return [dotted_name(handler.type)]


def _caught_class_names(handler: ast.ExceptHandler) -> set[str]:
    return {name.rpartition(".")[2] for name in _caught_types(handler)} or _CATCH_ALL_EXCEPTIONS


def _swallows_exception(handler: ast.ExceptHandler) -> bool:
    """Return whether a handler hides every exception, or does nothing at all about an unexpected one."""
    caught = _caught_class_names(handler)
    if caught & _CATCH_ALL_EXCEPTIONS:
        return all(_reports_nothing(statement) for statement in handler.body)
    is_unexpected = bool(caught - _CONTROL_FLOW_EXCEPTIONS)
    return is_unexpected and all(_does_nothing(statement) for statement in handler.body)


def _does_nothing(statement: ast.stmt) -> bool:
    """Return whether a statement is `pass`, `...` or another bare literal."""
    return isinstance(statement, ast.Pass) or (isinstance(statement, ast.Expr) and _is_literal(statement.value))


def _reports_nothing(statement: ast.stmt) -> bool:
    """Return whether a statement only moves on or substitutes a literal, as `continue` and `return None` do."""
    if isinstance(statement, ast.Pass | ast.Continue | ast.Break):
        return True
    return isinstance(statement, ast.Return | ast.Assign | ast.Expr) and _is_literal(statement.value)


def _is_literal(expression: ast.expr | None) -> bool:
    if expression is None:  # a bare `return`
        return True
    return not any(isinstance(node, ast.Name | ast.Call) for node in ast.walk(expression))
