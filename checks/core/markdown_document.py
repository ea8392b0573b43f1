"""Reads Markdown, such as a pull request's description, and says for each line what GitHub would show.

The result is a list of lines instead of a tree, so that a caller can edit a few lines and keep the rest as written.
"""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from checks.core.files import read_text

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

# Authors use a line that is all bold as a heading. It gets this level, which is below that of `######`.
BOLD_LEVEL = 7

_TEMPLATE_FOLDERS = (".github", "", "docs")  # where GitHub looks for a pull-request template
_MAX_CODE_CHARACTERS = 80
# This is parsed after the text. If it does not come back as a heading, the text left a fence or an HTML block open.
_SENTINEL_HEADING = "\n\n# end\n"

# An HTML comment, or a code span. Code spans are matched so that a "<!--" in one is not taken for a comment.
_CODE_SPAN_OR_COMMENT = re.compile(r"(?P<code_span>`[^`\n]+`)|<!--(?:-?>|.*?(?:-->|\Z))", re.DOTALL)
# An item of a task list, such as "- [x] Add tests" or "1. [ ] Add tests".
_TASK = re.compile(r"\s*(?:[-*+]|\d{1,9}[.)])\s+\[(?P<mark>[ xX])\](?:\s+|$)(?P<text>.*)")
# "**Motivation**", "__Motivation__:" or "<b>Motivation</b>", which may follow a number or an emoji.
_BOLD_LINE = re.compile(
    r"(?:\d+[.)]\s*)?[^\w\s*>+`-]*\s*(?:\*\*|__|<b>|<strong>)(?P<text>[^*<]+?)(?:\*\*|__|</b>|</strong>)\s*[:：]?"
)
# "<h2>Motivation</h2>"
_HTML_HEADING = re.compile(r"<h(?P<level>[1-6])\b[^>]*>(?P<text>.*)</h(?P=level)>", re.IGNORECASE)
# Markup that shows no text by itself, such as "<br>", "</details>", "&nbsp;" or a zero-width space.
_INVISIBLE_MARKUP = re.compile(
    r"</?(?:br|hr|p|div|span|details|summary|b|i|em|strong|sub|sup)\b[^<>]*>|&nbsp;|[\u200b\ufeff]", re.IGNORECASE
)
# The start of an element, such as "<pre".
_OPENING_TAG = re.compile(r"<(?P<name>\w+)")


@dataclass(frozen=True)
class MarkdownLine:
    raw: str
    """The line as it was written. For an underlined heading, this includes the underline."""
    kind: Literal["blank", "text", "code", "heading", "task"]
    """A "task" is a list item with a checkbox. A line that shows nothing, such as a comment, is "blank"."""
    text: str = ""
    """The visible text, without comments, a heading's `#` or a task's checkbox."""
    level: int = 0
    """For a heading, 1 to 6, or `BOLD_LEVEL`."""
    ticked: bool = False
    """For a task, whether its checkbox is ticked."""


@dataclass(frozen=True)
class MarkdownDocument:
    lines: tuple[MarkdownLine, ...]


def parse_markdown(text: str) -> MarkdownDocument:
    """Classify each line of `text`.

    If the text leaves a code fence or an HTML comment open, a line that closes it is added. Otherwise it would swallow
    any text that a caller appends.
    """
    text = text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
    raw_lines = text.replace("\0", "\ufffd").split("\n")  # CommonMark replaces NUL characters in the same way
    tokens = _tokenize(raw_lines)
    closing_line = _line_that_closes(tokens[-1])
    if closing_line:
        raw_lines.append(closing_line)
        tokens = _tokenize(raw_lines)
    return MarkdownDocument(_classify_lines(raw_lines, tokens))


def find_pull_request_template(top: Path) -> str | None:
    """Return the text of the pull-request template of the repository at `top`, or None if it has none."""
    for folder in _TEMPLATE_FOLDERS:
        for path in sorted((top / folder).glob("[pP][uU][lL][lL]_*")):  # GitHub accepts any case and any extension
            if path.stem.lower() == "pull_request_template" and path.is_file():
                return read_text(path, "the pull-request template")
    return None


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # this is slow to import, and checking only a title does not need it

    return MarkdownIt("commonmark").disable("inline")


def _tokenize(raw_lines: list[str]) -> "list[Token]":
    # On a Mac keyboard `#` is often typed with Option, which also turns the space after it into a no-break space.
    text = "\n".join(raw_lines).replace("#\N{NO-BREAK SPACE}", "# ")
    return _parser().parse(text + _SENTINEL_HEADING)


def _line_that_closes(last_token: "Token") -> str | None:
    """Return the line that closes the block which swallowed the sentinel heading, or None if no block did."""
    if last_token.type == "fence":
        return last_token.markup
    if last_token.type != "html_block":
        return None
    html = last_token.content.lstrip()
    tag = _OPENING_TAG.match(html)
    if tag:
        return f"</{tag['name']}>"
    if html.startswith("<!--"):
        return "-->"
    if html.startswith("<?"):
        return "?>"
    if html.startswith("<![CDATA["):
        return "]]>"
    return ">"  # a declaration, such as `<!DOCTYPE`


def _classify_lines(raw_lines: list[str], tokens: "list[Token]") -> tuple[MarkdownLine, ...]:
    lines_by_index = {index: MarkdownLine(raw, "blank") for index, raw in enumerate(raw_lines)}
    quotation_depth = 0
    for position, token in enumerate(tokens):
        if token.type in ("blockquote_open", "blockquote_close"):
            quotation_depth += token.nesting  # 1 for an opening token and -1 for a closing one
        if not token.map or token.map[0] >= len(raw_lines):  # the token has no lines, or is part of the sentinel
            continue
        start = token.map[0]
        end = min(token.map[1], len(raw_lines))

        if token.type == "heading_open" and quotation_depth == 0:
            name = _without_comments(tokens[position + 1].content, in_html_block=False)
            level = int(token.tag.removeprefix("h"))
            lines_by_index[start] = MarkdownLine("\n".join(raw_lines[start:end]), "heading", name, level)
            for index in range(start + 1, end):  # an underlined heading has several lines, which become one
                del lines_by_index[index]
        elif token.type in ("fence", "code_block"):
            # Every line gets the start of the code as its text. An empty fence has no text, but its lines are still
            # "code", so that a caller does not treat them as blank lines.
            code = token.content.strip()[:_MAX_CODE_CHARACTERS]
            for index in range(start, end):
                lines_by_index[index] = MarkdownLine(raw_lines[index], "code", code)
        elif token.type in ("paragraph_open", "heading_open", "html_block"):
            in_html_block = token.type == "html_block"
            visible_text = _without_comments("\n".join(raw_lines[start:end]), in_html_block)
            for index, visible in enumerate(visible_text.split("\n"), start):
                lines_by_index[index] = _classify_text_line(raw_lines[index], visible, in_html_block)
        elif token.type == "list_item_open" and raw_lines[start].strip() == "-":
            # Markdown reads a lone dash as an empty list item, but authors write it to mean "nothing to say".
            lines_by_index[start] = MarkdownLine(raw_lines[start], "text", "-")
    return tuple(lines_by_index.values())


def _classify_text_line(raw: str, visible: str, in_html_block: bool) -> MarkdownLine:
    """Classify a line of a paragraph or an HTML block. GitHub does not render Markdown in an HTML block."""
    task = _TASK.fullmatch(visible)
    if task and not in_html_block:
        return MarkdownLine(raw, "task", task["text"].strip(), ticked=task["mark"] != " ")
    visible = visible.strip()
    html_heading = _HTML_HEADING.fullmatch(visible)
    if html_heading:
        return MarkdownLine(raw, "heading", html_heading["text"], int(html_heading["level"]))
    bold = _BOLD_LINE.fullmatch(visible)
    if bold and not in_html_block:
        return MarkdownLine(raw, "heading", bold["text"], BOLD_LEVEL)
    text = _INVISIBLE_MARKUP.sub("", visible).strip()
    return MarkdownLine(raw, "text" if text else "blank", text)


def _without_comments(text: str, in_html_block: bool) -> str:
    """Remove the HTML comments from `text`, but keep their line breaks so that the number of lines stays the same."""
    if in_html_block:
        return _CODE_SPAN_OR_COMMENT.sub(_remove_if_comment, text)
    # In a paragraph, GitHub shows a comment that is never closed. So the text after the last "-->" stays as it is.
    before, last_comment_end, after = text.rpartition("-->")
    return _CODE_SPAN_OR_COMMENT.sub(_remove_if_comment, before + last_comment_end) + after


def _remove_if_comment(match: re.Match[str]) -> str:
    return match["code_span"] or "\n" * match[0].count("\n")
