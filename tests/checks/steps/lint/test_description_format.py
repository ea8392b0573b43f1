"""A template defines sections, and each line of a description counts for one of them."""

import pytest

from checks.core.markdown_document import parse_markdown
from tests.checks.steps.lint.formats import FASTDEPLOY_FORMAT, format_of_template, suggested


def section_states(text):
    """Return the state of each section that `text` has, by the first word of the section's name."""
    blocks = FASTDEPLOY_FORMAT.split(parse_markdown(text))
    found = {}
    for section in FASTDEPLOY_FORMAT.sections:
        state = FASTDEPLOY_FORMAT.section_state(section, blocks)
        if state != "missing":
            found[section.name.split()[0]] = state
    return found


@pytest.mark.parametrize(
    ("template", "names"),
    [
        ("# Pull request\n## Why\n### In detail\n## How", ["Why", "How"]),
        ("# Why\n## In detail", ["Why"]),
        ("# What does it do?\n## Tasks\n## Reviewers", ["What does it do?", "Tasks", "Reviewers"]),
        ("# Pull request description\n## Summary\n## Tasks", ["Summary", "Tasks"]),
        ("## Why\n## How\n# Legal", ["Legal"]),
        ("## 🚀\n## Why:\ntext\n## (Notes)", ["Why", "(Notes)"]),
    ],
)
def test_a_templates_sections_are_its_outermost_headings_except_a_page_title(template, names):
    assert [section.name for section in format_of_template(template).sections] == names


def test_a_templates_wording_gives_each_section_its_role_and_says_if_it_is_optional():
    template = "## Summary\n## Summary of changes\n## Notes\nIf any.\n## Tasks\n- [ ] Docs, if needed"
    assert [(section.role, section.required) for section in format_of_template(template).sections] == [
        ("motivation", True),
        ("changes", True),
        ("text", False),
        ("checklist", True),
    ]


def test_of_a_templates_lists_the_last_is_the_checklist():
    assert format_of_template("## Type\n- [ ] Fix\n## Tasks\n- [ ] Docs").checklist_section.name == "Tasks"


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("## Checklist\n", {"Checklist": "empty"}),
        ("## Usage\n- [ ] Not of the checklist", {"Usage": "empty"}),
        ("## Usage\n- [x] Not of the checklist", {"Usage": "filled"}),
        ("## Usage\n- [x] Be kind.\n\n  Always.", {"Usage": "empty"}),
        ("## Usage\n- [x] Be kind.\n\nRun it.", {"Usage": "filled"}),
        ("## Usage\n  Run it.", {"Usage": "filled"}),
        ("## Usage\n- [x] I added tests", {"Usage": "filled"}),
        ("## Checklist\n- [x] Be kind.", {"Checklist": "filled"}),
        ("## Motivation\n## Checklist\n- [x] Be kind.", {"Motivation": "empty", "Checklist": "filled"}),
        (
            "## Modifications\n## Motivation\nIt leaks.\n### Modifications\nSome.",
            {"Motivation": "filled", "Modifications": "empty"},
        ),
        ("# Notes\n## Why\nIt leaks.", {"Motivation": "filled"}),
    ],
)
def test_each_line_counts_for_the_right_section(text, found):
    assert section_states(text) == found


def test_words_beside_n_a_fill_a_section():
    assert section_states("## Motivation\nN/A\n\nBut it leaks.") == {"Motivation": "filled"}


def test_a_section_may_stand_at_a_deeper_level_and_the_authors_own_subheadings_are_kept():
    text = "## Motivation\n### In detail\nIt leaks.\n### Modifications\nSome."
    assert section_states(text) == {"Motivation": "filled", "Modifications": "filled"}
    assert "### In detail\n" in suggested(text)
