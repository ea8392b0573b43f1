"""Writes the suggested description, which is the author's description with the missing parts added.

Nothing that the author wrote is removed. Completing a suggested description a second time changes nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from checks.core.markdown_code import code_span
from checks.core.markdown_document import BOLD_LEVEL, MarkdownDocument, MarkdownLine
from checks.core.messages import MessageCatalog
from checks.core.report import File, FileScope
from checks.steps.lint.blocks import Block, blocks_of, lines_of
from checks.steps.lint.checklist import KnownFacts, can_be_ticked
from checks.steps.lint.description_format import TODO_LINE, DescriptionFormat
from checks.steps.lint.policy import Section
from checks.steps.lint.text import normalize

_MAX_LISTED_FILES = 30
_MAX_SYMBOLS_PER_FILE = 8
_DEFAULT_HEADING_LEVEL = 2
_BLANK_LINE = MarkdownLine("", "blank")


@dataclass(frozen=True)
class ChangeSummary:
    """What is known about the change, from which sections can be filled and boxes ticked."""

    changed_files: Sequence[str]
    """The result of `list_changed_files`."""
    known_facts: KnownFacts
    needs_accuracy_results: bool
    """Whether the change touches one of the policy's `accuracy-paths`."""
    measurements: Sequence[str] = ()
    """The lines of a Markdown table with the results of the policy's measurements."""


def list_changed_files(files: Sequence[File], scopes: Sequence[FileScope], say: MessageCatalog) -> list[str]:
    """Return a Markdown list item for each changed file, with the functions and classes that changed in it."""
    items = []
    for file, scope in zip(files[:_MAX_LISTED_FILES], scopes, strict=False):
        name = say(f"change.{file.status}", name=code_span(file.path), old=code_span(file.old_path or ""))
        symbols = scope.symbols_in_words(file, say, _MAX_SYMBOLS_PER_FILE)
        items.append(f"- {name}: {symbols}" if symbols else f"- {name}")
    if len(files) > _MAX_LISTED_FILES:
        items.append("- " + say("change.more", count=len(files) - _MAX_LISTED_FILES))
    return items


def suggest_description(
    expected: DescriptionFormat, description: MarkdownDocument, change: ChangeSummary, say: MessageCatalog
) -> str | None:
    """Return the completed description as Markdown, or None if there is nothing to add."""
    blocks = expected.split(description)
    original = _to_markdown(blocks)
    _move_misplaced_checklist_items(blocks)
    _add_missing_sections(expected, blocks)

    for section in expected.sections:
        section_blocks = blocks_of(section, blocks)
        if not section_blocks:
            continue
        for block in section_blocks:  # an earlier suggestion's TODO lines are written again below, if still needed
            block.lines = [line for line in block.lines if not TODO_LINE.fullmatch(line.raw)]
        if section.role == "checklist":
            _add_missing_checklist_items(expected, section, section_blocks)
            _tick_true_boxes(expected, section_blocks, change.known_facts)
        elif section.role == "accuracy" and change.measurements:
            if not any(line.raw.strip() == change.measurements[0] for line in lines_of(section_blocks)):
                _append_paragraph(section_blocks[0], [MarkdownLine(row, "text", row) for row in change.measurements])
        elif _needs_content(expected, section, blocks):
            _append_paragraph(section_blocks[0], _default_content(expected, section, change, say))

    completed = _to_markdown(blocks)
    return None if completed == original else completed


def _move_misplaced_checklist_items(blocks: list[Block]) -> None:
    """Put the items that `DescriptionFormat.split` took out of other sections under the checklist's heading."""
    misplaced = blocks[-1]
    if misplaced.section is None or misplaced.heading is not None:
        return
    blocks.pop()
    if not blocks_of(misplaced.section, blocks):
        blocks.append(_new_block(misplaced.section, blocks))
    _append_paragraph(blocks_of(misplaced.section, blocks)[0], misplaced.lines)


def _add_missing_sections(expected: DescriptionFormat, blocks: list[Block]) -> None:
    """Insert a block for each required section that is missing, after the section that should precede it."""
    introduction = blocks[0]  # the text before the first heading
    insert_at = 1
    for section in expected.sections:
        positions = [index for index, block in enumerate(blocks) if block.section is section]
        if positions:
            insert_at = positions[-1] + 1
            continue
        if not section.required:
            continue

        new_block = _new_block(section, blocks)
        if section.role == "motivation" and any(expected.is_content(line) for line in introduction.lines):
            _append_paragraph(new_block, introduction.lines)
            introduction.lines = []
        # Skip the author's own headings, so that none of them becomes a subheading of the new section.
        while insert_at < len(blocks) and blocks[insert_at].section is None:
            insert_at += 1
        blocks.insert(insert_at, new_block)
        insert_at += 1


def _new_block(section: Section, blocks: Sequence[Block]) -> Block:
    """Return an empty block for `section`, with a heading at the level that the author uses for sections."""
    levels = [block.heading.level for block in blocks if block.heading and block.section]
    level = _DEFAULT_HEADING_LEVEL
    if levels and levels[0] != BOLD_LEVEL:
        level = levels[0]
    heading = MarkdownLine(f"{'#' * level} {section.name}", "heading", section.name, level)
    return Block(heading, section)


def _needs_content(expected: DescriptionFormat, section: Section, blocks: Sequence[Block]) -> bool:
    if not section.required:
        return False
    state = expected.section_state(section, blocks)
    return state == "empty" or (state == "not-applicable" and not section.allow_na)


def _default_content(
    expected: DescriptionFormat, section: Section, change: ChangeSummary, say: MessageCatalog
) -> list[MarkdownLine]:
    """Return the lines for an empty section: the changed files, "N/A", or a TODO line for the author."""
    if section.role == "changes" and change.changed_files:
        return [MarkdownLine(item, "text", item) for item in change.changed_files]

    # A section that was guessed from a template always accepts "N/A", but its question may need a real answer.
    policy_allows_na = section.allow_na and bool(expected.policy.sections)
    may_not_apply = section.role == "text" or (section.role == "accuracy" and not change.needs_accuracy_results)
    if policy_allows_na and may_not_apply:
        return [MarkdownLine("N/A", "text", "N/A")]

    request = say(f"todo.{section.role}")
    return [MarkdownLine(f"> **TODO:** {request} <!-- replace this line -->", "text")]


def _add_missing_checklist_items(expected: DescriptionFormat, section: Section, blocks: Sequence[Block]) -> None:
    """Append the template's items that the author's checklist has neither in the same words nor in others."""
    boxes = [line for line in lines_of(blocks) if line.kind == "task"]
    present_facts = expected.claimed_facts(boxes)
    present_wordings = [normalize(box.text) for box in boxes]

    missing_lines = []
    for item in expected.template_items(section):
        template_wording = normalize(item.box.text)
        has_same_words = any(wording.startswith(template_wording) for wording in present_wordings)
        if not has_same_words and expected.claimed_fact(item.box) not in present_facts:
            missing_lines += [item.box, *item.lines_below]
    if not missing_lines:
        return

    last_block = blocks[-1]
    lines = _without_trailing_blanks(last_block.lines)
    if lines and lines[-1].kind == "task":
        last_block.lines = lines + missing_lines  # this continues the author's list
    else:
        _append_paragraph(last_block, missing_lines)


def _tick_true_boxes(expected: DescriptionFormat, blocks: Sequence[Block], known: KnownFacts) -> None:
    for block in blocks:
        for index, line in enumerate(block.lines):
            if not line.ticked and can_be_ticked(expected, line, known):
                block.lines[index] = replace(line, raw=line.raw.replace("[ ]", "[x]", 1))


def _append_paragraph(block: Block, lines: Sequence[MarkdownLine]) -> None:
    block.lines = [*_without_trailing_blanks(block.lines), _BLANK_LINE, *lines]


def _without_trailing_blanks(lines: Sequence[MarkdownLine]) -> list[MarkdownLine]:
    trimmed = list(lines)
    while trimmed and not trimmed[-1].raw.strip():
        trimmed.pop()
    return trimmed


def _to_markdown(blocks: Sequence[Block]) -> str:
    """Join the blocks, with exactly one blank line between them."""
    texts = []
    for block in blocks:
        lines = _without_trailing_blanks(block.lines)
        if block.heading:
            lines.insert(0, block.heading)
        if lines:
            texts.append("\n".join(line.raw for line in lines))
    return "\n\n".join(texts) + "\n"
