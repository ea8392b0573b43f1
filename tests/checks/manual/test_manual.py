"""The manual is complete, its links lead somewhere, and the output that it shows is real."""

import re
from itertools import pairwise

import pytest
from markdown_it import MarkdownIt

from checks.config.registry import all_rules
from tests.checks.manual.examples import PAGES, run_section, sections_with_commands, without_durations
from tests.checks.manual.rule_index import INDEX, documented_rules, index_text, rule_pages
from tests.checks.repo import ROOT


def examples():
    for page in PAGES:
        for section in sections_with_commands(page):
            # Each rule's example runs `checks` twice, which takes minutes for all of them.
            marks = [pytest.mark.full] if page.parent.name == "rules" else []
            yield pytest.param(section, id=f"{page.stem}: {section.heading}", marks=marks)


@pytest.mark.parametrize("section", list(examples()))
def test_an_example_shows_the_real_output(section, tmp_path):
    for block, transcript in run_section(section, tmp_path):
        assert without_durations(block.content) == without_durations(transcript), "run `make manual`"


def test_every_rule_has_a_section_with_its_default_level():
    documented = {rule.id: rule.level for page in rule_pages() for rule in documented_rules(page)}
    assert documented == {rule.id: rule.level for rule in all_rules()}


def test_the_list_of_rules_is_current():
    assert INDEX.read_text() == index_text(), "run `make manual`"


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    tokens = parse(page)
    found = set()
    for opening, inline in pairwise(tokens):
        if opening.type == "heading_open":
            heading = "".join(child.content for child in inline.children)
            found.add(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"))
    return found


def local_links(page):
    for token in parse(page):
        for child in token.children or ():
            if child.type == "link_open" and "://" not in child.attrs["href"]:
                yield child.attrs["href"]


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for link in local_links(page):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []
