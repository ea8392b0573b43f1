"""What the rules that read syntax trees share."""

from checks.python.syntax import MAX_PARSED_CHARACTERS, parse_module
from tests.checks.steps.analyse.edits import versions


def test_a_file_past_the_limit_is_not_parsed():
    assert parse_module("#" * MAX_PARSED_CHARACTERS) and not parse_module("#" * (MAX_PARSED_CHARACTERS + 1))


def test_what_was_removed_is_placed_at_its_gap_unless_the_file_went_too():
    edited, deleted = versions("a\nb\nc", "new\na\nc"), versions("a\nb\nc", "", "pkg/a.py", "deleted")
    assert [each.place_of_old(each.old.body[1]) for each in (edited, deleted)] == [("pkg/a.py", 3), ("pkg/a.py", None)]
