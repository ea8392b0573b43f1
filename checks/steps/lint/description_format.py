"""What a repository expects of a description, and how to tell the author's text from the template's.

A hint is a line of instructions that came from a pull-request template, such as "Tell us why". Authors often leave
hints in place, so a hint does not count as content.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from checks.core.markdown_document import BOLD_LEVEL, MarkdownDocument, MarkdownLine
from checks.steps.lint.blocks import Block, ChecklistItem, blocks_of, checklist_items, lines_of, split_at_headings
from checks.steps.lint.policy import DescriptionPolicy, Fact, Section
from checks.steps.lint.template_sections import TemplateSection, read_template_sections
from checks.steps.lint.text import normalize

# A suggested description has such a line wherever the author must write something. The middle part is translated.
TODO_LINE = re.compile(r"> \*\*TODO:\*\* .*<!-- replace this line -->")
# The marks of quotations and list items at the start of a line, such as "> - " or "1. ".
_LEADING_MARKERS = re.compile(r"^(?:[>\s]|[-*+•]\s|\d+[.)]\s)+")

SectionState = Literal["missing", "empty", "not-applicable", "filled"]


@dataclass(frozen=True)
class DescriptionFormat:
    """The sections, checklist items and hints that the policy and the pull-request templates define together."""

    policy: DescriptionPolicy
    templates: Sequence[MarkdownDocument]
    """The templates that an author may have started from. The repository's own comes first."""

    @cached_property
    def sections(self) -> tuple[Section, ...]:
        """The sections that the policy lists, or else those of the repository's template."""
        return self.policy.sections or tuple(inferred.section for inferred in self.template_sections)

    @cached_property
    def template_sections(self) -> list[TemplateSection]:
        """The sections of the repository's template. They are not used if the policy lists sections."""
        if self.policy.sections or not self.templates:
            return []
        return read_template_sections(self.templates[0])

    @cached_property
    def checklist_section(self) -> Section | None:
        """The last section with checkboxes. An earlier one tends to be a choice, such as "Type of change"."""
        checklists = [section for section in self.sections if section.role == "checklist"]
        return checklists[-1] if checklists else None

    @cached_property
    def template_checklist(self) -> list[ChecklistItem]:
        """The items that the template has in `checklist_section`."""
        if self.checklist_section is None:
            return []
        return self.template_items(self.checklist_section)

    def template_items(self, section: Section) -> list[ChecklistItem]:
        """Return the checklist items in `section`, from the first template that has any there."""
        for template in self.templates:
            items = []
            for block in blocks_of(section, split_at_headings(template, self.sections)):
                items += checklist_items(block.lines)
            if items:
                return items
        return []

    def split(self, description: MarkdownDocument) -> list[Block]:
        """Split a description into blocks.

        If the author deleted the checklist's heading, its items would appear to fill the section above them. Such
        items are moved to a last block, which belongs to the checklist section and has no heading.
        """
        blocks = split_at_headings(description, self.sections)
        if self.checklist_section is None:
            return blocks
        checklist_lines = lines_of(blocks_of(self.checklist_section, blocks))
        has_checklist = any(line.kind == "task" for line in checklist_lines)
        misplaced_lines = []
        for block in blocks:
            if not block.is_checklist:
                misplaced_lines += self._remove_checklist_items(block, has_checklist)
        if misplaced_lines:
            blocks.append(Block(heading=None, section=self.checklist_section, lines=misplaced_lines))
        return blocks

    def section_state(self, section: Section, blocks: Sequence[Block]) -> SectionState:
        section_blocks = blocks_of(section, blocks)
        if not any(block.heading for block in section_blocks):
            return "missing"
        lines = lines_of(section_blocks)
        if section.role == "checklist" and any(line.kind == "task" for line in lines):
            return "filled"
        content = [line for line in lines if self.is_content(line)]
        if not content:
            return "empty"
        if all(self._says_not_applicable(line) for line in content):
            return "not-applicable"
        return "filled"

    def is_content(self, line: MarkdownLine) -> bool:
        """Tell whether the author says something in `line`. An answer such as "N/A" counts."""
        if line.kind == "heading":
            # A bold line may be a whole sentence, but a real heading or a label such as "**Before:**" says nothing.
            is_label = line.raw.rstrip("*_ ").endswith((":", "："))
            return line.level == BOLD_LEVEL and not is_label and not self._is_hint_or_todo(line)
        if line.ticked or self._says_not_applicable(line):
            return True
        words = _LEADING_MARKERS.sub("", line.text).strip(" .…>-*+`")
        return bool(words) and not self._is_hint_or_todo(line)

    def is_hint(self, text: str) -> bool:
        """Tell whether `text` is a line of a template, or matches one of the policy's `hints`."""
        plain = _LEADING_MARKERS.sub("", text)
        return normalize(plain) in self._template_hints or self.matches_policy_hint(plain)

    def matches_policy_hint(self, text: str) -> bool:
        return any(re.search(pattern, text, re.IGNORECASE) for pattern in self.policy.hints)

    def claimed_fact(self, line: MarkdownLine) -> Fact | None:
        """Return the fact that a checkbox claims, or None if `line` is not a checkbox about a known fact."""
        if line.kind != "task":
            return None
        for fact, pattern in self.policy.facts.items():
            if re.search(pattern, line.text, re.IGNORECASE):
                return fact
        return None

    def claimed_facts(self, lines: Sequence[MarkdownLine]) -> set[Fact]:
        facts = (self.claimed_fact(line) for line in lines)
        return {fact for fact in facts if fact is not None}

    def _remove_checklist_items(self, block: Block, has_checklist: bool) -> list[MarkdownLine]:
        """Remove from `block` the lines that belong to the checklist, and return them."""
        # One box such as "I added tests" may describe the change. Boxes about several facts are a reworded checklist.
        is_reworded_checklist = not has_checklist and len(self.claimed_facts(block.lines)) > 1
        kept = []
        removed = []
        in_item = False
        for line in block.lines:
            if line.kind == "task":
                is_reworded_item = is_reworded_checklist and self.claimed_fact(line) is not None
                in_item = is_reworded_item or self._is_template_item(line)
            elif in_item and line.kind != "blank":
                is_indented = line.raw[:1].isspace()
                in_item = is_indented or self._is_hint_or_todo(line)
            if in_item and line.raw.strip():
                removed.append(line)
            else:
                kept.append(line)
        block.lines = kept
        return removed

    def _is_template_item(self, box: MarkdownLine) -> bool:
        """Tell whether a checkbox starts with the words of an item of the template's checklist."""
        words = normalize(box.text)
        for item in self.template_checklist:
            template_words = normalize(item.box.text)
            if template_words and words.startswith(template_words):
                return True
        return False

    def _is_hint_or_todo(self, line: MarkdownLine) -> bool:
        return TODO_LINE.fullmatch(line.raw.strip()) is not None or self.is_hint(line.text)

    def _says_not_applicable(self, line: MarkdownLine) -> bool:
        if line.text.strip() in self.policy.na:  # this also finds "-", of which `normalize` leaves nothing
            return True
        words = normalize(line.text)
        return bool(words) and any(words == normalize(answer) for answer in self.policy.na)

    @cached_property
    def _template_hints(self) -> set[str]:
        """The normalized lines of all templates. An "N/A" in a template is a default answer, and not a hint."""
        hints = set()
        for template in self.templates:
            for line in template.lines:
                words = normalize(_LEADING_MARKERS.sub("", line.text))
                if words and not self._says_not_applicable(line):
                    hints.add(words)
        return hints
