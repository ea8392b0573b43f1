"""Finds the assertions in a test, and recognises an edit that makes an assertion accept more."""

import ast
from collections import Counter

from checks.python.syntax import dotted_name

Assertion = ast.Assert | ast.Call
"""An `assert` statement, or a call such as `self.assertEqual(...)`, `check_output(...)` or `pytest.raises(...)`."""

_PYTEST_ASSERTION_FUNCTIONS = {"raises", "warns", "deprecated_call", "fail"}
_TOLERANCE_KEYWORDS = {"rel", "abs", "rtol", "atol", "rel_tol", "abs_tol", "delta"}


def count_checks(tree: ast.AST) -> int:
    """Return the number of assertions plus the number of cases that `parametrize` lists.

    Both are counted, so that turning several assertions into one parametrized assertion does not lower the count.
    """
    count = 0
    for node in ast.walk(tree):
        if _is_assertion(node):
            count += 1
        match node:
            case ast.Call(args=[_, ast.List(elts=cases) | ast.Tuple(elts=cases), *_]):
                if dotted_name(node).endswith("parametrize"):
                    count += len(cases)
    return count


def find_loosened_assertion(old_test: ast.AST, new_test: ast.AST) -> Assertion | None:
    """Return the first assertion of the new test that accepts more than the assertion which it replaces."""
    old_assertions = assertions_in(old_test)
    new_assertions = assertions_in(new_test)
    unchanged = Counter(map(ast.dump, old_assertions)) & Counter(map(ast.dump, new_assertions))
    removed = [assertion for assertion in old_assertions if ast.dump(assertion) not in unchanged]
    added = [assertion for assertion in new_assertions if ast.dump(assertion) not in unchanged]
    if len(removed) != len(added):
        return None  # it is not clear which assertion replaces which
    for old, new in zip(removed, added, strict=True):
        if _is_looser(old, new):
            return new
    return None


def assertions_in(tree: ast.AST) -> list[Assertion]:
    return [node for node in ast.walk(tree) if isinstance(node, Assertion) and _is_assertion(node)]


def _is_assertion(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.Assert)
    function = dotted_name(node).rpartition(".")[2]
    return function.lstrip("_").startswith(("assert", "check")) or function in _PYTEST_ASSERTION_FUNCTIONS


def _is_looser(old: Assertion, new: Assertion) -> bool:
    match new:
        # `assert True` and `assert anything or True` cannot fail.
        case ast.Assert(test=ast.Constant(value=constant)):
            return bool(constant)
        case ast.Assert(test=ast.BoolOp(op=ast.Or(), values=[*_, ast.Constant(value=constant)])):
            return bool(constant)
    match old, new:
        case ast.Assert(test=ast.Compare(left=actual, ops=[ast.Eq()], comparators=[expected])), ast.Assert(test=test):
            if _weakens_equality(actual, expected, test):
                return True
        # `raises(KeyError)` became `raises(Exception)`.
        case ast.Call(args=[old_type, *_]), ast.Call(args=[ast.Name(id="Exception" | "BaseException" as new_type), *_]):
            return dotted_name(old_type) != new_type
    return _raises_a_tolerance(old, new)


def _weakens_equality(actual: ast.expr, expected: ast.expr, new_test: ast.expr) -> bool:
    """Return whether `assert ACTUAL == EXPECTED` became a comparison such as `ACTUAL >= ...`, or just `ACTUAL`."""
    if ast.dump(new_test) == ast.dump(actual):
        return ast.unparse(expected) != "True"
    if isinstance(new_test, ast.Compare) and ast.dump(new_test.left) == ast.dump(actual):
        return not isinstance(new_test.ops[0], ast.Eq | ast.Is)
    return False


def _raises_a_tolerance(old: Assertion, new: Assertion) -> bool:
    old_tolerances = _tolerances_in(old)
    for keyword, value in _tolerances_in(new).items():
        if keyword in old_tolerances and value > old_tolerances[keyword]:
            return True
    return False


def _tolerances_in(assertion: Assertion) -> dict[str, float]:
    """Return the numbers that an assertion passes as tolerances, such as `{"rel": 1e-6}`."""
    tolerances = {}
    for node in ast.walk(assertion):
        match node:
            case ast.keyword(arg=str(keyword), value=ast.Constant(value=int() | float() as value)):
                if keyword in _TOLERANCE_KEYWORDS:
                    tolerances[keyword] = value
    return tolerances
