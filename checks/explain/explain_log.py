"""Says why a job failed, from its log."""

import re
from collections.abc import Callable
from typing import BinaryIO

from checks.core.messages import MessageCatalog
from checks.explain.causes import Diagnosis, diagnose, weigh
from checks.explain.causes.evidence import STEMS
from checks.explain.explanation import EMPTY_LOG, Excerpt, Explanation
from checks.explain.log import read_log
from checks.explain.secrets import Secrets

_LINE_WIDTH, _SAID_WIDTH, _NAME_WIDTH = 500, 160, 100
_LEADING_MARK = re.compile(r"^(?:E\s+|[#✗✖×❌]\s*)")


def explain_log(log: BinaryIO, say: MessageCatalog) -> Explanation:
    """Reads the stream once, to its end, in bounded memory. Raises `CannotCheck` for a ZIP or a damaged gzip file."""
    lines = read_log(log, STEMS, weigh)
    if any(line.text for line in lines):
        found = diagnose(lines)
        quoted, line = lines[found.excerpt.start : found.excerpt.stop], lines[found.at].number
    else:
        found, quoted, line = Diagnosis(EMPTY_LOG, 0, range(0), rerun=True), [], 0
    masked = Secrets.of(lines).mask
    return Explanation(
        kind=found.kind,
        cause=_cause(found, masked, say),
        advice=say(f"explain.{found.kind}.advice"),
        rerun=found.rerun,
        line=line,
        excerpt=Excerpt(
            start=quoted[0].number if quoted else 0,
            end=quoted[-1].number if quoted else 0,
            text="\n".join(_cut(masked(each.text), _LINE_WIDTH) for each in quoted),
        ),
    )


def _cause(found: Diagnosis, masked: Callable[[str], str], say: MessageCatalog) -> str:
    def quote(text: str | None, width: int) -> str:
        """Masked before it is cut, and unable to end the code span that it goes into."""
        return _cut(" ".join(_LEADING_MARK.sub("", masked(text or "").strip()).replace("`", "'").split()), width)

    said, subject, where = (
        quote(found.said, _SAID_WIDTH),
        quote(found.subject, _NAME_WIDTH),
        quote(found.where, _NAME_WIDTH),
    )
    named = f"explain.{found.kind}.named"
    cause = say(named if subject and named in say.sentences else f"explain.{found.kind}.cause", subject=subject)
    if where:
        cause = say("explain.where", cause=cause, where=where)
    return say("explain.quoting", cause=cause, said=said) if said else cause


def _cut(text: str, width: int) -> str:
    """The middle goes: a long line tends to begin with a place and to end with the reason."""
    return text if len(text) <= width else f"{text[: width * 3 // 5]}…{text[-(width * 2 // 5 - 1) :]}"
