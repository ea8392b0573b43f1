"""Writes the list of rules in docs/rules.md from the sections of the pages in docs/rules/."""

import re
from dataclasses import dataclass

from checks.steps import STEP_NAMES
from tests.checks.repo import ROOT

INDEX = ROOT / "docs/rules.md"
START_OF_LIST = "<!-- `make manual` writes the rest of this page. -->\n"
# A rule's section starts with its ID, its level, and a sentence that says what it finds.
SECTION = re.compile(
    r"^## `(?P<id>[a-z-]+)`\n\nDefault level: (?P<level>\w+)\.\s+(?P<summary>.+?[.:])(?=\s)", re.MULTILINE | re.DOTALL
)


@dataclass
class DocumentedRule:
    id: str
    level: str
    summary: str


def rule_pages():
    pages = [ROOT / f"docs/rules/{name}.md" for name in (*STEP_NAMES, "bot")]
    return [page for page in pages if page.exists()]


def documented_rules(page):
    rules = []
    for section in SECTION.finditer(page.read_text()):
        summary = " ".join(section["summary"].split()).rstrip(".:")
        summary_without_links = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", summary)
        rules.append(DocumentedRule(section["id"], section["level"], summary_without_links))
    return rules


def index_text():
    introduction = INDEX.read_text().partition(START_OF_LIST)[0]
    text = introduction + START_OF_LIST
    for page in rule_pages():
        title = page.read_text().partition("\n")[0].removeprefix("# ")
        text += f"\n## [{title}](rules/{page.name})\n\n| Rule | Level | Finding |\n|---|---|---|\n"
        for rule in documented_rules(page):
            text += f"| [`{rule.id}`](rules/{page.name}#{rule.id}) | {rule.level} | {rule.summary} |\n"
    return text


if __name__ == "__main__":
    INDEX.write_text(index_text())
