"""Writes text as Markdown code, so that nothing in the text is read as markup."""

import re


def backtick_fence(text: str, shortest: int) -> str:
    """A run of backticks that nothing in `text` can close."""
    return "`" * max(shortest, 1 + max(map(len, re.findall("`+", text)), default=0))


def code_span(text: str) -> str:
    text = re.sub(r"[\x00-\x1f\x7f\x85\u2028\u2029]", " ", text)
    ticks, pad = backtick_fence(text, 1), " " if "`" in text else ""
    return f"{ticks}{pad}{text}{pad}{ticks}"
