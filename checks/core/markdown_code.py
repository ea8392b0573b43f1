"""Writes text as Markdown code, so that nothing in the text is read as markup."""

import re

_CONTROL_OR_LINE_BREAK = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029]")


def backtick_fence(text: str, shortest: int) -> str:
    """Return at least `shortest` backticks, and more than any run of them in `text`, which then cannot close them."""
    longest_run = max((len(run) for run in re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest_run + 1)


def code_span(text: str) -> str:
    """Return `text` as inline code, on one line."""
    text = _CONTROL_OR_LINE_BREAK.sub(" ", text)
    fence = backtick_fence(text, 1)
    # Without the spaces, a backtick at either end of the text would become part of the fence.
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}"
