"""Cuts a description into its sections, and tells the author's words from the template's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from checks.core.markdown_document import BOLD_LEVEL, MarkdownDocument, MarkdownLine
from checks.steps.lint.policy import DescriptionPolicy, Fact, Section
from checks.steps.lint.tags import folded
from checks.steps.lint.template_sections import TemplateSection, asks_for_summary, template_section

# A suggestion marks what only the author can write with a line like this, in whatever language.
TODO = re.compile(r"> \*\*TODO:\*\* .*<!-- replace this line -->")

_DECORATION = re.compile(r":\w+:|<[^<>]*>|^\W*(?:\d+(?:\.\d+)*|[IVX]+(?=\.)|[一二三四五六七八九十](?=、))(?![a-zA-Z])")
_REMARK = re.compile(r"[(（][^()（）]*[)）]")
_MARKER = re.compile(r"^(?:[>\s]|[-*+•]\s|\d+[.)]\s)+")
_SENTENCE_END = re.compile(r"(?<=[.!?;])\s+|(?<=[。；])|\s[-–—]\s|[(（:：]")

State = Literal["missing", "empty", "na", "filled"]


@dataclass
class Block:
    """A heading and what stands under it. The text before the first heading has none."""

    heading: MarkdownLine | None
    section: Section | None
    lines: list[MarkdownLine] = field(default_factory=list)


@dataclass(frozen=True)
class Form:
    """What a description is expected to look like. `templates` are the texts that an author may have begun from."""

    policy: DescriptionPolicy
    templates: Sequence[MarkdownDocument]

    @cached_property
    def sections(self) -> tuple[Section, ...]:
        return self.policy.sections or tuple(each.section for each in self.template_sections)

    @cached_property
    def template_sections(self) -> list[TemplateSection]:
        """The sections under the outermost headings of the repository's template, unless the policy lists its own."""
        if self.policy.sections or not self.templates:
            return []
        lines = self.templates[0].lines
        headings = [line for line in lines if line.kind == "heading" and _name(line.text)]
        levels = sorted(line.level for line in headings)
        top_section = None
        if len(levels) > 2 and levels[0] < levels[1] and headings[0].level == levels[0]:
            # A lone heading above all others is the page's title, unless it alone asks what the change is.
            levels.pop(0)
            if [heading for heading in headings if asks_for_summary(heading)] == headings[:1]:
                top_section = headings[0]
        found: dict[str, tuple[MarkdownLine, list[MarkdownLine]]] = {}
        under: list[MarkdownLine] = []
        for line in lines:
            if line.kind == "heading" and _name(line.text) and (line.level == levels[0] or line is top_section):
                found[_name(line.text)] = (line, under := [])
            else:
                under.append(line)
        return [template_section(heading, under) for heading, under in found.values()]

    def items_of(self, section: Section | None) -> list[list[MarkdownLine]]:
        """The template's tasks in `section`, each with the lines that follow it."""
        for template in self.templates:
            lists = (block.lines for block in self._cut(template) if section and block.section is section)
            if items := [item for lines in lists for item in task_items(lines)]:
                return items
        return []

    @cached_property
    def items(self) -> list[list[MarkdownLine]]:
        return self.items_of(self.checklist)

    @cached_property
    def checklist(self) -> Section | None:
        return next((section for section in reversed(self.sections) if section.role == "checklist"), None)

    def blocks(self, document: MarkdownDocument) -> list[Block]:
        """A checklist that lost its heading is taken out of the section above it, and comes last without one."""
        blocks = self._cut(document)
        if self.checklist is None:
            return blocks
        listed = any(line.kind == "task" for block in blocks if block.section is self.checklist for line in block.lines)
        stray = Block(None, self.checklist)
        for block in blocks:
            if block.section and block.section.role == "checklist":
                continue
            recognised = not listed and len({self.fact(line) for line in block.lines} - {None}) > 1
            kept: list[MarkdownLine] = []
            moving = False
            for line in block.lines:
                if line.kind == "task":
                    moving = (recognised and bool(self.fact(line))) or any(
                        folded(line.text).startswith(folded(item[0].text) or "\0") for item in self.items
                    )
                elif line.kind != "blank":
                    moving = moving and (line.raw[:1].isspace() or self.is_hint(line))
                (stray.lines if moving and line.raw.strip() else kept).append(line)
            block.lines = kept
        return [*blocks, stray] if stray.lines else blocks

    def state(self, section: Section, blocks: Sequence[Block]) -> State:
        own = [block for block in blocks if block.section is section]
        if not any(block.heading for block in own):
            return "missing"
        lines = [line for block in own for line in block.lines]
        if section.role == "checklist" and any(line.kind == "task" for line in lines):
            return "filled"
        content = [line for line in lines if self.is_content(line)]
        return "empty" if not content else "na" if all(map(self._is_na, content)) else "filled"

    def is_content(self, line: MarkdownLine) -> bool:
        if line.kind == "heading":  # a bold line may be a sentence, but a label alone says nothing
            return (
                line.level == BOLD_LEVEL and not self.is_hint(line) and not line.raw.rstrip("*_ ").endswith((":", "："))
            )
        if line.kind == "task" and line.ticked:
            return True
        return self._is_na(line) or (bool(_MARKER.sub("", line.text).strip(" .…>-*+`")) and not self.is_hint(line))

    def is_hint(self, line: MarkdownLine) -> bool:
        return bool(TODO.fullmatch(line.raw.strip())) or self._is_boilerplate(line.text)

    def fact(self, line: MarkdownLine) -> Fact | None:
        """What a checklist item claims, where that is something we know of."""
        claims = (fact for fact, pattern in self.policy.facts.items() if re.search(pattern, line.text, re.IGNORECASE))
        return next(claims, None) if line.kind == "task" else None

    def remark(self, item: Sequence[MarkdownLine]) -> str:
        """What the author added to a checklist item, after its first sentence or beneath it."""
        text = item[0].text
        own = next(
            (known[0].text.rstrip(".") for known in self.items if text.startswith(known[0].text.rstrip("."))), None
        )
        sentences = [text.removeprefix(own)] if own else _SENTENCE_END.split(text)[1:]
        added = [sentence for sentence in sentences if folded(sentence) and not self._is_boilerplate(sentence)]
        return " ".join(added + [line.text for line in item[1:] if self.is_content(line)]).strip(" .,:，：()（）")

    def statements(self, box: MarkdownLine) -> list[str]:
        """Return the sentences of a checklist item, without those that the policy lists as hints."""
        sentences = (sentence.strip() for sentence in _SENTENCE_END.split(box.text))
        return [sentence for sentence in sentences if folded(sentence) and not self._is_policy_hint(sentence)]

    def _is_policy_hint(self, text: str) -> bool:
        return any(re.search(hint, text, re.IGNORECASE) for hint in self.policy.hints)

    def _is_na(self, line: MarkdownLine) -> bool:
        return line.text.strip() in self.policy.na or folded(line.text) in set(map(folded, self.policy.na)) - {""}

    def _is_boilerplate(self, text: str) -> bool:
        plain = _MARKER.sub("", text)
        return folded(plain) in self._hints or self._is_policy_hint(plain)

    @cached_property
    def _hints(self) -> set[str]:
        lines = (line for template in self.templates for line in template.lines)
        return {folded(_MARKER.sub("", line.text)) for line in lines if not self._is_na(line)} - {""}

    def _cut(self, document: MarkdownDocument) -> list[Block]:
        names = {_name(section.name): section for section in self.sections}
        aliases = {_name(alias): section for section in self.sections for alias in section.aliases}
        headings = [line for line in document.lines if line.kind == "heading"]
        outermost = {_name(line.text): line.level for line in sorted(headings, key=lambda line: -line.level)}
        blocks = [Block(None, None)]
        for line in document.lines:
            current = blocks[-1]
            if line.kind == "heading":
                name = _name(line.text)
                level = current.heading.level if current.heading and current.section else BOLD_LEVEL
                nested = line.level > level
                # `Motivation / 动机` names its section twice.
                halves = (_name(half) for half in re.split(r"[/|]|(?<=[a-z])\s*(?=[\u4e00-\u9fff])", line.text))
                if name in names and not (nested and outermost[name] < line.level):
                    blocks.append(Block(line, names[name]))
                elif not nested and (alias := aliases.get(name) or names.get(next(halves))):
                    blocks.append(Block(line, alias))
                elif nested or line.level == BOLD_LEVEL or (current.section and level == BOLD_LEVEL):
                    current.lines.append(line)
                else:
                    blocks.append(Block(line, None))
            else:
                current.lines.append(line)
        return blocks


def task_items(lines: Sequence[MarkdownLine]) -> list[list[MarkdownLine]]:
    """Each task with the text directly under it."""
    items: list[list[MarkdownLine]] = []
    open_ = False
    for line in lines:
        if line.kind == "task":
            items.append([line])
            open_ = True
        elif open_ := open_ and line.kind == "text":
            items[-1].append(line)
    return items


def _name(heading: str) -> str:
    """A heading without its numbering, emoji, markup and bracketed remark."""
    plain = _DECORATION.sub("", heading.replace("\ufe0f\u20e3", ""))
    return folded(_REMARK.sub("", plain)) or folded(plain)
