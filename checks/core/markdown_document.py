"""Reads a pull request's description as GitHub would show it."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from checks.core.files import read_text

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

_SENTINEL = "\n\n# end\n"  # if this comes back as anything but a heading, the text left something open
_SPAN_OR_COMMENT = re.compile(r"(`[^`\n]+`)|<!--(?:-?>|.*?(?:-->|\Z))", re.DOTALL)
_TASK = re.compile(r"\s*(?:[-*+]|\d{1,9}[.)])\s+\[([ xX])\](?:\s+|$)(.*)")
_BOLD = re.compile(
    r"(?:\d+[.)]\s*)?[^\w\s*>+`-]*\s*(?:\*\*|__|<b>|<strong>)([^*<]+?)(?:\*\*|__|</b>|</strong>)\s*[:：]?"
)
_HTML_HEADING = re.compile(r"<h([1-6])\b[^>]*>(.*)</h\1>", re.IGNORECASE)
_EMPTY_MARKUP = re.compile(
    r"</?(?:br|hr|p|div|span|details|summary|b|i|em|strong|sub|sup)\b[^<>]*>|&nbsp;|[\u200b\ufeff]", re.IGNORECASE
)
_HTML_CLOSERS = (("<!--", "-->"), ("<?", "?>"), ("<![", "]]>"), ("<!", ">"))
_TEMPLATE_FOLDERS = (".github", "", "docs")
BOLD_LEVEL = 7  # a bold line that stands as a heading ranks below every real one


@dataclass(frozen=True)
class MarkdownLine:
    raw: str  # as written; an underlined heading spans several lines
    kind: Literal["blank", "text", "code", "heading", "task"]
    text: str = ""  # what is visible, without comments and without a heading's or a task's marks
    level: int = 0
    ticked: bool = False


@dataclass(frozen=True)
class MarkdownDocument:
    lines: tuple[MarkdownLine, ...]


def parse_markdown(text: str) -> MarkdownDocument:
    """A fence or comment that the text leaves open is closed, or it would swallow anything appended."""
    raw = re.sub(r"\r\n?", "\n", text).lstrip("\ufeff").replace("\0", "\ufffd").split("\n")
    tokens = _tokens(raw)
    if closer := _closer(tokens[-1]):
        tokens = _tokens(raw := [*raw, closer])
    lines: list[MarkdownLine | None] = [MarkdownLine(line, "blank") for line in raw]
    quoted = 0
    for index, token in enumerate(tokens):
        quoted += {"blockquote_open": 1, "blockquote_close": -1}.get(token.type, 0)
        if not token.map or token.map[0] >= len(raw):
            continue
        start, end = token.map[0], min(token.map[1], len(raw))
        if token.type == "heading_open" and not quoted:
            name = _visible(tokens[index + 1].content, False)
            heading = MarkdownLine("\n".join(raw[start:end]), "heading", name, int(token.tag[1]))
            lines[start:end] = [heading, *[None] * (end - start - 1)]
        elif token.type in ("fence", "code_block"):
            # Empty fences show nothing, but they stay code, so that no one takes them for spare lines.
            lines[start:end] = [MarkdownLine(line, "code", token.content.strip()[:80]) for line in raw[start:end]]
        elif token.type in ("paragraph_open", "heading_open", "html_block"):
            html_block = token.type == "html_block"
            shown = _visible("\n".join(raw[start:end]), html_block).split("\n")
            lines[start:end] = [_line(*pair, html_block) for pair in zip(raw[start:end], shown, strict=True)]
        elif token.type == "list_item_open" and raw[start].strip() == "-":
            lines[start] = MarkdownLine(raw[start], "text", "-")
    return MarkdownDocument(tuple(line for line in lines if line))


def find_pull_request_template(top: Path) -> str | None:
    """The repository's pull-request template, from any of the places where GitHub looks."""
    for folder in _TEMPLATE_FOLDERS:
        for path in sorted((top / folder).glob("[pP][uU][lL][lL]_*")):
            if path.stem.lower() == "pull_request_template" and path.is_file():
                return read_text(path, "the pull-request template")
    return None


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # slow to import, and a title alone needs none of it

    return MarkdownIt("commonmark").disable("inline")


def _tokens(lines: list[str]) -> "list[Token]":
    # On a Mac keyboard `#` is often typed with Option, which also turns the space after it into a no-break one.
    text = "\n".join(lines).replace("#\xa0", "# ")
    return _parser().parse(text + _SENTINEL)


def _visible(text: str, html_block: bool) -> str:
    """`text` without its comments, and with as many lines. Only in an HTML block may a comment stay open."""
    end = len(text) if html_block else text.rfind("-->") + 3 if "-->" in text else 0
    return _SPAN_OR_COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text[:end]) + text[end:]


def _line(raw: str, shown: str, html_block: bool) -> MarkdownLine:
    if not html_block and (task := _TASK.fullmatch(shown)):
        return MarkdownLine(raw, "task", task[2].strip(), ticked=task[1] != " ")
    shown = shown.strip()
    if heading := _HTML_HEADING.fullmatch(shown):
        return MarkdownLine(raw, "heading", heading[2], int(heading[1]))
    if not html_block and (bold := _BOLD.fullmatch(shown)):
        return MarkdownLine(raw, "heading", bold[1], BOLD_LEVEL)
    shown = _EMPTY_MARKUP.sub("", shown).strip()
    return MarkdownLine(raw, "text" if shown else "blank", shown)


def _closer(last: "Token") -> str:
    if last.type == "fence":
        return last.markup
    if last.type != "html_block":
        return ""
    opening = last.content.lstrip()
    tag = re.match(r"<(\w+)", opening)
    return f"</{tag[1]}>" if tag else next(closer for opener, closer in _HTML_CLOSERS if opening.startswith(opener))
