"""The helpers for rules that work on syntax trees."""

from checks.python.syntax import MAX_PARSED_CHARACTERS, parse_module
from tests.checks.steps.analyse.edits import versions


def test_a_file_past_the_limit_is_not_parsed():
    assert parse_module("#" * MAX_PARSED_CHARACTERS)
    assert not parse_module("#" * (MAX_PARSED_CHARACTERS + 1))


def test_a_removed_statement_is_reported_where_it_was_unless_its_file_was_deleted():
    edited = versions("a\nb\nc", "new\na\nc")
    assert edited.place_of_old(edited.old.body[1]) == ("pkg/a.py", 3)
    deleted = versions("a\nb\nc", "", "pkg/a.py", "deleted")
    assert deleted.place_of_old(deleted.old.body[1]) == ("pkg/a.py", None)
