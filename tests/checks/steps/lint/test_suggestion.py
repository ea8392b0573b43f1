"""The suggested description adds what is missing."""

import re

import pytest

from checks.core.report import File, FileScope
from checks.steps.lint.suggestion import list_changed_files
from tests.checks.explain.logs import words
from tests.checks.steps.lint.formats import format_of_template, suggested


@pytest.mark.parametrize(
    ("text", "headings"),
    [
        ("", "## Motivation ## Modifications ## Usage ## Accuracy ## Checklist"),
        ("###### Usage\nx", "###### Motivation ###### Modifications ###### Usage ###### Accuracy ###### Checklist"),
        ("# Mine\nx\n### Usage\nx", "# Mine ### Motivation ### Modifications ### Usage ### Accuracy ### Checklist"),
        ("**Usage**\n\nx", "## Motivation ## Modifications ## Accuracy ## Checklist"),
    ],
)
def test_missing_sections_are_added_in_order_at_the_authors_level(text, headings):
    assert " ".join(re.findall(r"(?m)^#+ \w+", suggested(text))) == headings


def test_a_missing_checklist_gets_the_templates_items_and_an_optional_one_is_left_out():
    assert suggested("").endswith("## Checklist\n\n- [ ] Add unit tests.\n  Say why not.\n- [ ] Be kind.\n")
    assert suggested("## Why\nx", format_of_template("## Why\n## Tasks (optional)\n- [ ] Docs")) is None


def test_only_the_box_itself_is_ticked():
    text = "## Checklist\n- [ ] Add unit tests. <!-- or leave [ ] -->"
    assert "- [x] Add unit tests. <!-- or leave [ ] -->\n" in suggested(text, tests=True)


@pytest.mark.parametrize(("count", "last"), [(30, "29.py"), (32, " 2 more")])
def test_a_long_list_of_changed_files_ends_with_how_many_more_there_are(count, last):
    files = [File(path=f"{number}.py", status="modified") for number in range(count)]
    scope = [FileScope(path=file.path, added=1, removed=0) for file in files]
    assert last in list_changed_files(files, scope, words())[-1]


def test_a_checklist_keeps_the_authors_order():
    text = "## Checklist\n- [ ] Be kind.\n- [ ] My own.\n- [ ] Add unit tests.\n"
    assert suggested(text).endswith(text)
