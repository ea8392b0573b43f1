"""What a checklist's items claim, and what the author added to them."""

import pytest

from checks.core.markdown_document import parse_markdown
from checks.steps.lint.checklist import find_known_facts, reason_for_no_tests
from checks.steps.lint.title_parts import TitleReview
from tests.checks.steps.lint.formats import FASTDEPLOY_FORMAT


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        ("- [ ] Add unit tests.", None),
        ("- [ ] Add unit tests: it needs a GPU.", "it needs a GPU"),
        ("- [ ] Add unit tests. Say why not.", None),
        ("- [ ] Add unit tests.\n  Say why not.\n  It needs a GPU.", "It needs a GPU"),
        ("- [ ] Add unit tests.\n\nThanks for reading.", None),
        ("- [ ] I added tests (it needs a GPU)", "it needs a GPU"),
        ("- [ ] Add unit tests, but for the GPU", "but for the GPU"),
        ("- [ ] Be kind. Always.", None),
    ],
)
def test_the_reason_for_no_test_is_what_the_author_added_to_that_item(item, reason):
    assert (
        reason_for_no_tests(
            FASTDEPLOY_FORMAT, FASTDEPLOY_FORMAT.split(parse_markdown(f"## Checklist\nSee below.\n{item}"))
        )
        == reason
    )


@pytest.mark.parametrize(("text", "known"), [("Equal.", True), ("", False), ("N/A", None)])
def test_the_box_about_accuracy_is_judged_by_that_section(text, known):
    blocks = FASTDEPLOY_FORMAT.split(parse_markdown(f"## Motivation\nIt leaks.\n## Accuracy Tests\n{text}"))
    assert find_known_facts(FASTDEPLOY_FORMAT, blocks, TitleReview(), None)["accuracy"] is known
