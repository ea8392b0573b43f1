"""Without sections in the policy, a description is held to what the repository's template clearly demands."""

import re

import pytest

from tests.checks.repo import CALC

SUMMARY = "## What this does and why\n"
NEW_TEST = "\n\ndef test_more():\n    assert add(2, 2) == 4\n"


def with_template(repo, template):
    return repo.start(CALC | {".github/pull_request_template.md": template})


def lint(repo, body):
    return repo.checks("lint", "--title", "Fix it", "--body-file", "-", stdin=body.encode())


@pytest.mark.parametrize(
    "section",
    [
        "## Breaking change\n<!-- Say what breaks. -->\n",
        "## Migration\n<!--\nDelete this section unless users must act.\n-->\n",
        "## Reference issues\n<!-- For example, #1. -->\n",
        "## Which issue does this close?\nCloses #\n",
        "## Any other comments?\n",
        "## Special notes for the reviewer\n",
        "## Additional documentation\n```docs\n\n```\n",
        "## Tools used\n<!-- If a model wrote any of it, tick what applies. -->\n- [ ] Code\n",
        "## Benchmarks\nLeave this blank for a change that is not about speed.\n",
        "## Benchmarks\n<!-- This section is not required. -->\n",
        "## 截图（非必填）\n",
        "## Pictures\n<!-- Required. Only for UI changes; otherwise delete this section. -->\n",
        "## Our review process\n" + "A maintainer reads every change within a week or two. " * 5 + "\n",
    ],
)
def test_an_optional_section_may_be_left_as_it_is_or_removed(repo, section):
    with_template(repo, SUMMARY + section)
    for body in (f"{SUMMARY}It leaks.\n{section}", f"{SUMMARY}It leaks.\n"):
        assert lint(repo, body)["findings"] == []


@pytest.mark.parametrize(
    ("section", "level"),
    [
        ("## Test plan\n", "warning"),
        ("## Test plan\n<!-- Write NONE when no test is required. -->\n", "warning"),
        ("## Test plan\n<!-- This section is required for kernels. -->\n", "warning"),
        ("## Test plan (required)\n", "error"),
        ("## Test plan\n<!-- Required. -->\n", "error"),
        ("## Release notes\n<!-- This section is mandatory. -->\n", "error"),
        ("## Release notes\n<!-- Do not delete this section. -->\n", "error"),
    ],
)
def test_another_section_blocks_only_if_the_template_calls_it_required(repo, section, level):
    with_template(repo, SUMMARY + section)
    assert lint(repo, f"{SUMMARY}It leaks.\n{section}").rules() == [("description-empty", level)]
    assert lint(repo, f"{SUMMARY}It leaks.\n").rules() == [("description-missing", level)]


def test_a_description_must_say_what_the_change_is_in_some_place(repo):
    template = "## Description\n<!-- Link the issue, if applicable. -->\n## Motivation\n## Type\n- [ ] Fix\n"
    with_template(repo, template)
    for says_nothing in ("", template, template.replace("[ ]", "[x]")):
        assert lint(repo, says_nothing).code == 1
    for says_it in ("It leaks.", "## The problem\nIt leaks.", template.replace("## Type", "It leaks.\n## Type")):
        assert lint(repo, says_it).code == 0


def test_a_draft_does_not_answer_the_templates_questions_for_the_author(repo):
    draft = lint(with_template(repo, SUMMARY + "## Test plan\n"), "")["suggested_body"]
    assert (draft.count("TODO"), "N/A" in draft) == (2, False)


def boxes_ticked_in_draft(repo):
    return re.findall(r"- \[x\] (.*)", lint(repo, "")["suggested_body"])


def test_a_draft_ticks_only_a_box_that_claims_no_more_than_is_known(repo):
    plain = ["I've added tests.", "Tests added", "Add unit tests"]
    claim_more = [
        "New functions are added to the typing tests in `api.py`.",
        "I added tests that prove that the fix works.",
        "Tests added and passed",
        "Add tests (they must cover every branch)",
        "I added docs and tests.",
    ]
    with_template(repo, SUMMARY + "## Checklist\n" + "".join(f"- [ ] {box}\n" for box in plain + claim_more))
    assert boxes_ticked_in_draft(repo.append("tests/test_add.py", NEW_TEST)) == plain


@pytest.mark.parametrize(
    "edit",
    [
        {"tests/conftest.py": "import os\n"},
        {"tests/test_add.py": CALC["tests/test_add.py"] + "# A remark.\n"},
        {"tests/test_add.py": None, "tests/test_mul.py": CALC["tests/test_mul.py"] + CALC["tests/test_add.py"]},
        {"web/cart.test.ts": "run();\n"},
    ],
    ids=["a fixture", "a comment", "a moved test", "another language"],
)
def test_an_edit_that_may_add_no_test_neither_ticks_nor_contradicts_the_box(repo, edit):
    with_template(repo, SUMMARY + "## Checklist\n- [ ] Tests added\n").write(edit)
    assert boxes_ticked_in_draft(repo) == []
    assert lint(repo, f"{SUMMARY}It leaks.\n## Checklist\n- [x] Tests added\n")["findings"] == []


@pytest.mark.parametrize(
    ("box", "is_untrue"),
    [
        ("I added tests that prove that the fix works.", True),
        ("I added tests, if any were needed.", False),
        ("New functions are added to the typing tests.", False),
    ],
)
def test_a_ticked_box_with_a_condition_is_not_contradicted(repo, box, is_untrue):
    with_template(repo, f"{SUMMARY}## Checklist\n- [ ] {box}\n").append("calc/add.py", "A = 1\n")
    result = lint(repo, f"{SUMMARY}It leaks.\n## Checklist\n- [x] {box}\n")
    assert result.rules() == ([("checklist-untrue", "warning")] if is_untrue else [])
