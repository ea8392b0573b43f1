"""A test that the change deletes, skips, or lets pass more easily."""

import ast
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

from checks.core.observation import Observation
from checks.python.syntax import FunctionNode, ModuleChange, dotted_name, member_statements

_SKIPS = {"skip", "skipif", "skipIf", "skipUnless", "skipTest", "xfail", "expectedFailure", "importorskip"}
_EXPECTATIONS = {"raises", "warns", "deprecated_call", "fail"}
_TOLERANCES = {"rel", "abs", "rtol", "atol", "rel_tol", "abs_tol", "delta"}
_MOST_COMPARED = 200  # deleted tests, and new ones that may be them under another name


@dataclass(frozen=True)
class _Test:
    versions: ModuleChange
    node: FunctionNode
    marks: Sequence[ast.expr]  # its decorators, its class's and its module's

    @property
    def skips(self) -> dict[str, int]:
        calls = (node for node in ast.walk(self.node) if isinstance(node, ast.Call))
        found = (each for each in (*self.marks, *calls) if dotted_name(each).rpartition(".")[2] in _SKIPS)
        return {dotted_name(each).rpartition(".")[2].lower(): each.lineno for each in found}

    @property
    def is_edited(self) -> bool:
        first = min(each.lineno for each in (self.node, *self.node.decorator_list))
        return any(line in self.versions.file.added_lines for line in range(first, (self.node.end_lineno or first) + 1))

    @cached_property
    def calls(self) -> set[str]:
        return {dotted_name(node) for each in self.node.body for node in ast.walk(each) if isinstance(node, ast.Call)}

    @cached_property
    def words(self) -> list[str]:
        return " ".join(map(ast.unparse, self.node.body)).split()


def review_tests(changed: Sequence[ModuleChange], removed: Collection[str]) -> Iterator[Observation]:
    """`removed` are the names that the source has lost, whose tests rightly go with them."""
    old = {key: test for each in changed for key, test in _tests(each, each.old)}
    new = {key: test for each in changed for key, test in _tests(each, each.new)}
    fresh = [test for key, test in new.items() if key not in old]
    edited = [test for test in new.values() if test.is_edited][:_MOST_COMPARED]
    added = sum(_weight(each.new) - _weight(each.old) for each in changed)
    for key, before in old.items():
        moved = (test for test in fresh if test.node.name == before.node.name)
        if after := new.get(key) or next(moved, None):
            if fault := _weakening(before, after, checks_lost=added < 0):
                yield Observation("code-test-weakened", {"test": key[1]}, fault[0], after.versions.file.path, fault[1])
        elif not (
            _mentions(before.node, removed)
            or _lives_on(before, fresh)
            or (added >= 0 and any(before.calls <= other.calls for other in edited))  # merged into another
        ):
            path, line = before.versions.place_of_old(before.node)
            yield Observation("code-test-weakened", {"test": key[1]}, "deleted", path, line)


def _tests(versions: ModuleChange, tree: ast.Module) -> Iterator[tuple[tuple[str, str], _Test]]:
    def within(body: list[ast.stmt], prefix: str, marks: list[ast.expr]) -> Iterator[tuple[tuple[str, str], _Test]]:
        for node in body:
            if isinstance(node, ast.Assign) and dotted_name(node.targets[0]) == "pytestmark":
                marks = marks + (node.value.elts if isinstance(node.value, ast.List | ast.Tuple) else [node.value])
        for node in member_statements(body):
            if isinstance(node, ast.ClassDef):
                yield from within(node.body, f"{prefix}{node.name}.", marks + node.decorator_list)
            elif isinstance(node, FunctionNode) and node.name.startswith("test"):
                yield (versions.file.path, prefix + node.name), _Test(versions, node, marks + node.decorator_list)

    return within(tree.body, "", [])


def _checks(tree: ast.AST) -> list[ast.Assert | ast.Call]:
    def is_check(call: ast.Call) -> bool:
        name = dotted_name(call).rpartition(".")[2]
        return name.lstrip("_").startswith(("assert", "check")) or name in _EXPECTATIONS

    return [n for n in ast.walk(tree) if isinstance(n, ast.Assert) or (isinstance(n, ast.Call) and is_check(n))]


def _rows(tree: ast.AST) -> int:
    calls = (
        node for node in ast.walk(tree) if isinstance(node, ast.Call) and dotted_name(node).endswith("parametrize")
    )
    return sum(len(rows.elts) for call in calls for rows in call.args[1:2] if isinstance(rows, ast.List | ast.Tuple))


def _weight(tree: ast.AST) -> int:
    """Assertions may become rows of parameters, and tests may be merged, at no loss."""
    return len(_checks(tree)) + _rows(tree)


def _weakening(before: _Test, after: _Test, checks_lost: bool) -> tuple[str, int] | None:
    if skips := [line for kind, line in after.skips.items() if kind not in before.skips]:
        return "skipped", skips[0]
    was, now = _checks(before.node), _checks(after.node)
    if _weight(after.node) < _weight(before.node) and (checks_lost or not now):
        return "fewer", after.node.lineno
    kept = Counter(map(ast.dump, was)) & Counter(map(ast.dump, now))
    gone, come = ([check for check in checks if ast.dump(check) not in kept] for checks in (was, now))
    looser = (new for old, new in zip(gone, come, strict=False) if len(gone) == len(come) and _is_looser(old, new))
    return next((("looser", check.lineno) for check in looser), None)


def _is_looser(old: ast.Assert | ast.Call, new: ast.Assert | ast.Call) -> bool:
    def tolerances(check: ast.AST) -> dict[str | None, float]:
        given = (each for each in ast.walk(check) if isinstance(each, ast.keyword) and each.arg in _TOLERANCES)
        values = {each.arg: each.value.value for each in given if isinstance(each.value, ast.Constant)}
        return {name: value for name, value in values.items() if isinstance(value, int | float)}

    match old, new:
        case _, ast.Assert(
            test=ast.Constant(value=last) | ast.BoolOp(op=ast.Or(), values=[*_, ast.Constant(value=last)])
        ):
            return bool(last)
        case ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[wanted])), ast.Assert(test=test):
            if (
                isinstance(test, ast.Compare)
                and ast.dump(test.left) == ast.dump(left)
                and not isinstance(test.ops[0], ast.Eq | ast.Is)
            ):
                return True
            if ast.dump(test) == ast.dump(left) and ast.unparse(wanted) != "True":
                return True
        case ast.Call(args=[kind, *_]), ast.Call(args=[ast.Name(id="Exception" | "BaseException") as broad, *_]):
            return dotted_name(kind) != broad.id
    before = tolerances(old)
    return any(value > before.get(name, value) for name, value in tolerances(new).items())


def _mentions(test: FunctionNode, names: Collection[str]) -> bool:
    used = (node for node in ast.walk(test) if isinstance(node, ast.Name | ast.Attribute))
    return any(dotted_name(node).rpartition(".")[2] in names for node in used)


def _lives_on(test: _Test, fresh: Sequence[_Test]) -> bool:
    words = test.words
    return any(SequenceMatcher(None, words, other.words).quick_ratio() > 0.8 for other in fresh[:_MOST_COMPARED])
