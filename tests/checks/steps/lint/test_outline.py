"""How a description is cut into sections, what its checklist claims, and how it is completed."""

import re

import pytest

from checks.config.policy_file import parse_policy
from checks.core.markdown_document import parse_markdown
from checks.core.report import File, FileScope
from checks.steps.lint.checklist import no_test_reason, truths
from checks.steps.lint.outline import Form
from checks.steps.lint.policy import DescriptionPolicy
from checks.steps.lint.suggestion import Material, change_list, suggest_description
from checks.steps.lint.title import TitleReview
from tests.checks.explain.logs import words

TEMPLATE = "## Usage\n- [ ] Not of the checklist\n## Checklist\n- [ ] Add unit tests.\n  Say why not.\n- [ ] Be kind.\n"
FORM = Form(parse_policy({"preset": "fastdeploy"}).description, [parse_markdown(TEMPLATE)])


def own_form(template):
    return Form(DescriptionPolicy(), [parse_markdown(template)])


def states(text, form=FORM):
    blocks = form.blocks(parse_markdown(text))
    return {each.name.split()[0]: state for each in form.sections if (state := form.state(each, blocks)) != "missing"}


def suggested(text, form=FORM, **known):
    return suggest_description(form, parse_markdown(text), Material([], known, False), words())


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
def test_a_templates_sections_are_its_outermost_headings_but_for_a_title(template, names):
    assert [section.name for section in own_form(template).sections] == names


def test_a_templates_wording_gives_each_section_its_role_and_says_if_it_is_optional():
    template = "## Summary\n## Summary of changes\n## Notes\nIf any.\n## Tasks\n- [ ] Docs, if needed"
    assert [(section.role, section.required) for section in own_form(template).sections] == [
        ("motivation", True),
        ("changes", True),
        ("text", False),
        ("checklist", True),
    ]


def test_of_a_templates_lists_the_last_is_the_checklist():
    assert own_form("## Type\n- [ ] Fix\n## Tasks\n- [ ] Docs").checklist.name == "Tasks"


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
def test_what_belongs_to_which_section(text, found):
    assert states(text) == found


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        ("- [ ] Add unit tests.", None),
        ("- [ ] Add unit tests: it needs a card.", "it needs a card"),
        ("- [ ] Add unit tests. Say why not.", None),
        ("- [ ] Add unit tests.\n  Say why not.\n  It needs a card.", "It needs a card"),
        ("- [ ] Add unit tests.\n\nThanks for reading.", None),
        ("- [ ] I added tests (it needs a card)", "it needs a card"),
        ("- [ ] Add unit tests, but for the card", "but for the card"),
        ("- [ ] Be kind. Always.", None),
    ],
)
def test_the_reason_for_no_test_is_what_the_author_added_to_that_item(item, reason):
    assert no_test_reason(FORM, FORM.blocks(parse_markdown(f"## Checklist\nSee below.\n{item}"))) == reason


@pytest.mark.parametrize(("text", "known"), [("Equal.", True), ("", False), ("N/A", None)])
def test_the_box_about_accuracy_is_judged_by_that_section(text, known):
    blocks = FORM.blocks(parse_markdown(f"## Motivation\nIt leaks.\n## Accuracy Tests\n{text}"))
    assert truths(FORM, blocks, TitleReview(), None)["accuracy"] is known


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
    assert suggested("## Why\nx", own_form("## Why\n## Tasks (optional)\n- [ ] Docs")) is None


def test_only_the_box_itself_is_ticked():
    text = "## Checklist\n- [ ] Add unit tests. <!-- or leave [ ] -->"
    assert "- [x] Add unit tests. <!-- or leave [ ] -->\n" in suggested(text, tests=True)


@pytest.mark.parametrize(("count", "last"), [(30, "29.py"), (32, " 2 more")])
def test_a_long_list_of_changed_files_ends_with_how_many_more_there_are(count, last):
    files = [File(path=f"{number}.py", status="modified") for number in range(count)]
    scope = [FileScope(path=file.path, added=1, removed=0) for file in files]
    assert last in change_list(files, scope, words())[-1]


def test_a_checklist_keeps_the_authors_order():
    text = "## Checklist\n- [ ] Be kind.\n- [ ] My own.\n- [ ] Add unit tests.\n"
    assert suggested(text).endswith(text)


def test_words_beside_n_a_fill_a_section():
    assert states("## Motivation\nN/A\n\nBut it leaks.") == {"Motivation": "filled"}


def test_a_section_may_stand_at_a_deeper_level_and_the_authors_own_subheadings_are_kept():
    text = "## Motivation\n### In detail\nIt leaks.\n### Modifications\nSome."
    assert states(text) == {"Motivation": "filled", "Modifications": "filled"}
    assert "### In detail\n" in suggested(text)
