"""The rule `code-test-weakened`: the change deletes a test, skips it, or lets it pass more easily."""

import ast
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

from checks.core.observation import Observation
from checks.python.syntax import FunctionNode, ModuleChange, dotted_name, member_statements, walk_statements
from checks.steps.analyse.assertions import assertions_in, count_checks, find_loosened_assertion

# The marks, decorators and calls with which pytest and unittest skip a test or excuse its failure.
_SKIP_NAMES = {"skip", "skipif", "skipIf", "skipUnless", "skipTest", "xfail", "expectedFailure", "importorskip"}
_MAX_CANDIDATES = 200  # a deleted test is compared with at most this many tests that might have replaced it
_MIN_SIMILARITY_OF_RENAMED_TEST = 0.8  # on difflib's scale from 0 to 1


@dataclass(frozen=True)
class _TestFunction:
    """One version, old or new, of a test function."""

    module: ModuleChange
    name: str
    """The name with its classes, such as `TestPool.test_free`."""
    node: FunctionNode
    marks: Sequence[ast.expr]
    """The decorators of the function and of its classes, and the values of `pytestmark`."""

    @property
    def key(self) -> tuple[str, str]:
        return self.module.file.path, self.name

    @property
    def skip_lines(self) -> dict[str, int]:
        """The line of each kind of skip that applies. In lower case, unittest's `skipIf` equals pytest's `skipif`."""
        calls = [node for node in ast.walk(self.node) if isinstance(node, ast.Call)]
        lines = {}
        for expression in (*self.marks, *calls):
            name = dotted_name(expression).rpartition(".")[2]
            if name in _SKIP_NAMES:
                lines[name.lower()] = expression.lineno
        return lines

    @property
    def lines(self) -> range:
        first_line = min(node.lineno for node in (self.node, *self.node.decorator_list))
        return range(first_line, (self.node.end_lineno or first_line) + 1)

    @property
    def has_added_lines(self) -> bool:
        return any(line in self.module.file.added_lines for line in self.lines)

    @cached_property
    def called_names(self) -> set[str]:
        names: set[str] = set()
        for statement in self.node.body:
            names.update(dotted_name(node) for node in ast.walk(statement) if isinstance(node, ast.Call))
        return names

    @cached_property
    def body_words(self) -> list[str]:
        return " ".join(ast.unparse(statement) for statement in self.node.body).split()


def removed_definitions(changes: Sequence[ModuleChange]) -> set[str]:
    """Return the names of the functions and classes that the changed files defined before and no longer define."""
    before: set[str] = set()
    after: set[str] = set()
    for change in changes:
        before.update(_defined_names(change.old))
        after.update(_defined_names(change.new))
    return before - after


def _defined_names(tree: ast.Module) -> set[str]:
    return {node.name for node in walk_statements(tree) if isinstance(node, FunctionNode | ast.ClassDef)}


def find_weakened_tests(changes: Sequence[ModuleChange], removed_names: Collection[str]) -> Iterator[Observation]:
    """Compare the tests in the changed test files. A test that uses one of `removed_names` may be deleted with it."""
    old_tests = {}
    new_tests = {}
    for change in changes:
        old_tests.update({test.key: test for test in _test_functions(change, change.old.body)})
        new_tests.update({test.key: test for test in _test_functions(change, change.new.body)})
    added_tests = [test for test in new_tests.values() if test.key not in old_tests]
    edited_tests = [test for test in new_tests.values() if test.has_added_lines]
    changed_old_tests = [old for old in old_tests.values() if not _is_unchanged(old, new_tests.get(old.key))]
    if not changed_old_tests:
        return
    # If the total did not fall, then checks that one test lost were probably moved to another test or to a helper.
    total_checks_fell = sum(count_checks(change.new) - count_checks(change.old) for change in changes) < 0

    for old in changed_old_tests:
        new = new_tests.get(old.key) or _find_moved_test(old, added_tests)
        if new:
            yield from _compare_versions(old, new, total_checks_fell)
            continue
        if _uses_any(old, removed_names) or _was_renamed(old, added_tests):
            continue
        if not total_checks_fell and _was_merged(old, edited_tests):
            continue
        path, line = old.module.place_of_old(old.node)
        yield Observation("code-test-weakened", {"test": old.name}, "deleted", path, line)


def _is_unchanged(old: _TestFunction, new: _TestFunction | None) -> bool:
    """Return whether the diff leaves the test's lines as they were, and the same marks apply to it."""
    if new is None or not old.module.leaves_unchanged(old.lines, new.lines):
        return False
    return list(map(dotted_name, old.marks)) == list(map(dotted_name, new.marks))


def _test_functions(
    module: ModuleChange, body: list[ast.stmt], class_prefix: str = "", outer_marks: Sequence[ast.expr] = ()
) -> Iterator[_TestFunction]:
    """Yield the test functions in the body of a module or a class, including those of nested classes."""
    marks = [*outer_marks, *_pytestmark_values(body)]
    for node in member_statements(body):
        if isinstance(node, ast.ClassDef):
            yield from _test_functions(module, node.body, f"{class_prefix}{node.name}.", marks + node.decorator_list)
        elif isinstance(node, FunctionNode) and node.name.startswith("test"):
            yield _TestFunction(module, class_prefix + node.name, node, marks + node.decorator_list)


def _pytestmark_values(body: list[ast.stmt]) -> Iterator[ast.expr]:
    for node in body:
        if isinstance(node, ast.Assign) and dotted_name(node.targets[0]) == "pytestmark":
            if isinstance(node.value, ast.List | ast.Tuple):
                yield from node.value.elts
            else:
                yield node.value


def _compare_versions(old: _TestFunction, new: _TestFunction, total_checks_fell: bool) -> Iterator[Observation]:
    """Yield at most one observation, for the most serious way in which a test was weakened."""

    def weakened(case: str, line: int) -> Observation:
        return Observation("code-test-weakened", {"test": old.name}, case, new.module.file.path, line)

    for kind, line in new.skip_lines.items():
        if kind not in old.skip_lines:
            yield weakened("skipped", line)
            return
    lost_checks = count_checks(new.node) < count_checks(old.node)
    if lost_checks and (total_checks_fell or not assertions_in(new.node)):
        yield weakened("fewer", new.node.lineno)
        return
    loosened = find_loosened_assertion(old.node, new.node)
    if loosened:
        yield weakened("looser", loosened.lineno)


def _find_moved_test(old: _TestFunction, added_tests: Sequence[_TestFunction]) -> _TestFunction | None:
    """Return a test with the same function name in another class or file."""
    for candidate in added_tests:
        if candidate.node.name == old.node.name:
            return candidate
    return None


def _uses_any(test: _TestFunction, names: Collection[str]) -> bool:
    for node in ast.walk(test.node):
        if isinstance(node, ast.Name | ast.Attribute) and dotted_name(node).rpartition(".")[2] in names:
            return True
    return False


def _was_renamed(old: _TestFunction, added_tests: Sequence[_TestFunction]) -> bool:
    """Return whether the change adds a test with nearly the same body."""
    for candidate in added_tests[:_MAX_CANDIDATES]:
        similarity = SequenceMatcher(None, old.body_words, candidate.body_words).quick_ratio()
        if similarity > _MIN_SIMILARITY_OF_RENAMED_TEST:
            return True
    return False


def _was_merged(old: _TestFunction, edited_tests: Sequence[_TestFunction]) -> bool:
    """Return whether a new or edited test calls everything that the deleted test called."""
    return any(old.called_names <= candidate.called_names for candidate in edited_tests[:_MAX_CANDIDATES])
