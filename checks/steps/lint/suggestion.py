"""Completes a description. It only ever adds to what the author wrote, and doing it twice changes nothing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from checks.core.markdown_code import code_span
from checks.core.markdown_document import MarkdownDocument, MarkdownLine
from checks.core.messages import MessageCatalog
from checks.core.report import File, FileScope
from checks.steps.lint.checklist import Truths, is_verified
from checks.steps.lint.outline import TODO, Block, Form
from checks.steps.lint.policy import Section
from checks.steps.lint.tags import folded

_MOST_FILES = 30
_MOST_SYMBOLS = 8
_BLANK = MarkdownLine("", "blank")


@dataclass(frozen=True)
class Material:
    """What is known about the change, to fill sections from."""

    changes: Sequence[str]  # Markdown list items
    known: Truths
    decides_output: bool


def change_list(files: Sequence[File], scope: Sequence[FileScope], say: MessageCatalog) -> list[str]:
    items = []
    for file, touched in zip(files[:_MOST_FILES], scope, strict=False):
        listed = touched.symbols_in_words(file, say, _MOST_SYMBOLS)
        name = say(f"change.{file.status}", name=code_span(file.path), old=code_span(file.old_path or ""))
        items.append(f"- {name}: {listed}" if listed else f"- {name}")
    if len(files) > _MOST_FILES:
        items.append("- " + say("change.more", count=len(files) - _MOST_FILES))
    return items


def suggest_description(form: Form, document: MarkdownDocument, material: Material, say: MessageCatalog) -> str | None:
    """None when there is nothing to add."""
    blocks = form.blocks(document)
    before = _text(blocks)
    _add_headings(form, blocks)
    for section in form.sections:
        own = [block for block in blocks if block.section is section]
        if not own:
            continue
        for block in own:
            block.lines = [line for line in block.lines if not TODO.fullmatch(line.raw)]
        state = form.state(section, blocks)
        if section.role == "checklist":
            _complete_checklist(form, own, material.known)
        elif section.required and (state == "empty" or (state == "na" and not section.allow_na)):
            own[0].lines = [*_trimmed(own[0].lines), _BLANK, *_filling(form, section, material, say)]
    after = _text(blocks)
    return after if after != before else None


def _add_headings(form: Form, blocks: list[Block]) -> None:
    """Puts each missing section after the one that precedes it in the template."""
    if blocks[-1].section and not blocks[-1].heading:  # checklist items that stood elsewhere
        stray = blocks.pop()
        home = next((block for block in blocks if block.section is stray.section), None)
        if home:
            home.lines = [*_trimmed(home.lines), _BLANK, *stray.lines]
        elif stray.section:
            blocks.append(Block(_heading(stray.section, blocks), stray.section, [_BLANK, *stray.lines]))
    at = 1
    for section in form.sections:
        if places := [index for index, block in enumerate(blocks) if block.section is section]:
            at = places[-1] + 1
        elif section.required:
            block = Block(_heading(section, blocks), section)
            if section.role == "motivation" and any(map(form.is_content, blocks[0].lines)):
                block.lines, blocks[0].lines = [_BLANK, *_trimmed(blocks[0].lines)], []
            # Past the author's own headings, so that none of them nests under ours.
            while at < len(blocks) and blocks[at].section is None:
                at += 1
            blocks.insert(at, block)
            at += 1


def _heading(section: Section, blocks: Sequence[Block]) -> MarkdownLine:
    """At the level that the author uses for sections."""
    level = next((block.heading.level for block in blocks if block.heading and block.section), 2)
    level = level if level <= 6 else 2
    return MarkdownLine(f"{'#' * level} {section.name}", "heading", section.name, level)


def _filling(form: Form, section: Section, material: Material, say: MessageCatalog) -> list[MarkdownLine]:
    if section.role == "changes" and material.changes:
        return [MarkdownLine(item, "text", item) for item in material.changes]
    results_owed = section.role == "accuracy" and material.decides_output
    na_is_allowed = section.allow_na and bool(form.policy.sections)  # a template may want a real answer
    if na_is_allowed and section.role in ("text", "accuracy") and not results_owed:
        return [MarkdownLine("N/A", "text", "N/A")]
    return [MarkdownLine(f"> **TODO:** {say(f'todo.{section.role}')} <!-- replace this line -->", "text")]


def _complete_checklist(form: Form, blocks: Sequence[Block], known: Truths) -> None:
    tasks = [line for block in blocks for line in block.lines if line.kind == "task"]
    facts, texts = {form.fact(line) for line in tasks} - {None}, [folded(line.text) for line in tasks]
    lacking = [
        line
        for item in form.items_of(blocks[0].section)
        if form.fact(item[0]) not in facts and not any(text.startswith(folded(item[0].text)) for text in texts)
        for line in item
    ]
    if lacking:
        lines = _trimmed(blocks[-1].lines)
        blocks[-1].lines = lines + ([] if lines and lines[-1].kind == "task" else [_BLANK]) + lacking
    for block in blocks:
        block.lines = [
            replace(line, raw=re.sub(r"\[ \]", "[x]", line.raw, count=1))
            if not line.ticked and is_verified(form, line, known)
            else line
            for line in block.lines
        ]


def _trimmed(lines: Sequence[MarkdownLine]) -> list[MarkdownLine]:
    end = len(lines)
    while end and not lines[end - 1].raw.strip():
        end -= 1
    return list(lines[:end])


def _text(blocks: Sequence[Block]) -> str:
    parts = ("\n".join(line.raw for line in (block.heading, *_trimmed(block.lines)) if line) for block in blocks)
    return "\n\n".join(filter(None, parts)) + "\n"
