"""Which of the tools' diagnostics are new, and which of those can block."""

from dataclasses import replace

from checks.core.change import Change
from checks.steps.analyse.diagnostic import Diagnostic
from checks.steps.analyse.new_diagnostics import find_new_diagnostics, report_diagnostics
from tests.checks.steps.analyse.edits import changed_file

UNUSED = Diagnostic("ruff", "F401", "`os` is unused.", "a.py", 1, "import os")
UNDEFINED = Diagnostic("ruff", "F821", "Undefined name `x`", "a.py", 1, "x")


def new_locations(head, base, *files):
    return [(found.path, found.line) for found in find_new_diagnostics(head, base, Change("main", "0", "1", files))]


def test_of_two_equal_diagnostics_the_one_on_the_added_line_is_new():
    edit = changed_file("pass\nimport os", "import os\npass\nimport os", "a.py")
    assert new_locations([UNUSED, replace(UNUSED, line=3)], [replace(UNUSED, line=2)], edit) == [("a.py", 1)]


def test_another_use_of_a_name_that_the_tool_already_could_not_resolve_is_not_new():
    assert new_locations([UNDEFINED, replace(UNDEFINED, line=2)], [UNDEFINED]) == []


def test_new_diagnostics_come_in_the_order_of_their_locations():
    assert new_locations([replace(UNUSED, path="b.py"), UNUSED], []) == [("a.py", 1), ("b.py", 1)]


def test_in_a_test_only_an_undefined_name_cannot_block():
    undefined, unused = report_diagnostics([UNDEFINED, UNUSED], lambda _: True)
    assert (undefined.may_block, unused.may_block) == (False, True)
    assert unused.facts["message"] == "`os` is unused"  # our sentence has a full stop of its own
