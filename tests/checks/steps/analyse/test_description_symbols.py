"""Names in a description that are not in the code."""

import re

import pytest

from checks.core.markdown_document import MarkdownDocument, MarkdownLine
from checks.steps.analyse.description_symbols import report_unknown_symbols, symbols_in
from tests.checks.repo import CALC


def test_only_the_nearest_name_is_offered():
    (observation,) = report_unknown_symbols({"layerid": True}, {"layer_id", "layer_ids"})
    assert observation.facts["near"] == "layer_id"


def test_only_names_that_neither_version_of_the_code_has_are_reported(repo, tmp_path):
    repo.start(CALC | {"calc/a.py": "def old_name(self):\n    return self.layer_id\n"})
    body = tmp_path / "body.md"
    body.write_text(
        "Renames `old_name()`, as self.layerid and `_check_tokens` need; like `mul()`, `print()` and `other_tool`.\n"
        "<!-- `_hint` -->\n```\nself.sample\n```\n"
    )
    result = repo.write({"calc/a.py": "def new_name(self):\n    return self.layer_id\n"}).analyse("--body-file", body)
    quoted_names = [re.findall("`(.*?)`", finding["message"]) for finding in result.findings("description-")]
    assert quoted_names == [["layerid", "layer_id"], ["_check_tokens"]]


@pytest.mark.parametrize("text", ["a" * 250_000, "](" * 125_000, "`a." * 80_000], ids=["word", "links", "spans"])
def test_the_longest_description_is_searched_for_names_in_one_pass(text):
    assert symbols_in(MarkdownDocument((MarkdownLine(f"{text} self.last", "text", text),))) == {"last": True}
