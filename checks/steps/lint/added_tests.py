"""Finds out whether a change adds tests, so that a checklist's "tests were added" can be verified."""

from checks.context import RunContext
from checks.core.languages import PYTHON, is_test_by_convention, language_of
from checks.python.syntax import FunctionNode, parse_module, walk_statements


def change_adds_tests(context: RunContext) -> bool | None:
    """Return True if the change adds a Python test function, and False if it adds or edits no test file at all.

    Return None for any other edit of a test file. It may add a test case in a way that counting functions misses.
    """
    project = context.project
    added_functions = 0
    for file in context.change.files:
        # Deleted files are counted too, so that a test which only moved is not taken for a new one.
        if file.path in project.test_modules or file.status == "deleted":
            added_functions += _count_test_functions(project.source(file.path))
            added_functions -= _count_test_functions(context.old_source(file))
    if added_functions > 0:
        return True

    for file in context.change.files:
        if file.status == "deleted":
            continue
        is_in_other_language = language_of(file.path) not in (None, PYTHON)
        if project.is_test(file.path) or (is_in_other_language and is_test_by_convention(file.path)):
            return None
    return False


def _count_test_functions(source: str) -> int:
    tree = parse_module(source)
    if tree is None:
        return 0
    return sum(isinstance(node, FunctionNode) and node.name.startswith("test") for node in walk_statements(tree))
