"""Splits a description at its headings, and works out which expected section each heading starts.

A block is one heading with the lines below it. A section can have several blocks, if its heading is repeated.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from checks.core.markdown_document import BOLD_LEVEL, MarkdownDocument, MarkdownLine
from checks.steps.lint.policy import Section
from checks.steps.lint.text import normalize

_KEYCAP = "\ufe0f\u20e3"  # these two characters turn the digit before them into an emoji
_HEADING_DECORATION = re.compile(
    r":\w+:"  # an emoji code, such as ":rocket:"
    r"|<[^<>]*>"  # an HTML tag
    r"|^\W*(?:\d+(?:\.\d+)*|[IVX]+(?=\.)|[一二三四五六七八九十](?=、))(?![a-zA-Z])"  # numbering: "2.1", "IV." or "三、"
)
# A remark such as "(required)".
_IN_PARENTHESES = re.compile(r"[(（][^()（）]*[)）]")
# The place between the two languages of a heading such as "Motivation / 动机" or "Motivation 动机".
_BEFORE_TRANSLATION = re.compile(r"[/|]|(?<=[a-z])\s*(?=[\u4e00-\u9fff])")


@dataclass
class Block:
    heading: MarkdownLine | None
    """None for the text before the first heading, and for checklist items that were found in another section."""
    section: Section | None
    """None if the block is not part of any expected section."""
    lines: list[MarkdownLine] = field(default_factory=list)

    @property
    def is_checklist(self) -> bool:
        return self.section is not None and self.section.role == "checklist"


@dataclass
class ChecklistItem:
    box: MarkdownLine
    """The line with the checkbox."""
    lines_below: list[MarkdownLine] = field(default_factory=list)
    """The text that follows the checkbox's line with no blank line between them."""


def split_at_headings(document: MarkdownDocument, sections: Sequence[Section]) -> list[Block]:
    """Return the blocks of `document`. The first one holds the text before any heading, and may be empty.

    A subheading that is not the name of a section stays among the lines of its section's block.
    """
    matcher = _SectionMatcher(document, sections)
    blocks = [Block(heading=None, section=None)]
    for line in document.lines:
        current = blocks[-1]
        if line.kind != "heading":
            current.lines.append(line)
            continue

        section_level = current.heading.level if current.heading and current.section else None
        is_subheading = section_level is not None and line.level > section_level
        section = matcher.section_started_by(line, is_subheading)
        if section is not None:
            blocks.append(Block(line, section))
        elif is_subheading or BOLD_LEVEL in (line.level, section_level):
            # A bold line has no real level. It does not end a section, and only another section ends one that it began.
            current.lines.append(line)
        else:
            blocks.append(Block(line, section=None))
    return blocks


def blocks_of(section: Section | None, blocks: Iterable[Block]) -> list[Block]:
    """Return the blocks of `section`. If that is None, return the blocks that are in no section."""
    return [block for block in blocks if block.section is section]


def lines_of(blocks: Iterable[Block]) -> list[MarkdownLine]:
    """Return the lines of all `blocks`, without their headings."""
    lines = []
    for block in blocks:
        lines += block.lines
    return lines


def checklist_items(lines: Iterable[MarkdownLine]) -> list[ChecklistItem]:
    items = []
    current = None
    for line in lines:
        if line.kind == "task":
            current = ChecklistItem(line)
            items.append(current)
        elif line.kind == "text" and current is not None:
            current.lines_below.append(line)
        else:
            current = None
    return items


def normalize_heading(heading: str) -> str:
    """Return a heading in a form for comparing. For example, `2. 🚀 Test plan (required)` becomes `testplan`."""
    plain = _HEADING_DECORATION.sub("", heading.replace(_KEYCAP, ""))
    without_remark = normalize(_IN_PARENTHESES.sub("", plain))
    return without_remark or normalize(plain)


class _SectionMatcher:
    """Finds the expected section that a heading of one document names."""

    def __init__(self, document: MarkdownDocument, sections: Sequence[Section]) -> None:
        self._by_name: dict[str, Section] = {}
        self._by_alias: dict[str, Section] = {}
        for section in sections:
            self._by_name[normalize_heading(section.name)] = section
            for alias in section.aliases:
                self._by_alias[normalize_heading(alias)] = section

        # For each heading, the smallest level at which the document uses it. `#` is level 1.
        self._outermost_level: dict[str, int] = {}
        for line in document.lines:
            if line.kind == "heading":
                name = normalize_heading(line.text)
                self._outermost_level[name] = min(line.level, self._outermost_level.get(name, line.level))

    def section_started_by(self, heading: MarkdownLine, is_subheading: bool) -> Section | None:
        name = normalize_heading(heading.text)
        if is_subheading:
            # Only a section's exact name counts here, and only if that section has no heading at an outer level.
            has_outer_heading = self._outermost_level[name] < heading.level
            return None if has_outer_heading else self._by_name.get(name)
        first_language = normalize_heading(_BEFORE_TRANSLATION.split(heading.text)[0])
        return self._by_name.get(name) or self._by_alias.get(name) or self._by_name.get(first_language)
