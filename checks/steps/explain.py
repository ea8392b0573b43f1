"""Says why a job failed, from its log."""

import re
from typing import BinaryIO

from checks.model.explanation import EMPTY, EXCERPT_LINES, NO_FAILURE, Excerpt, Explanation
from checks.model.words import Words
from checks.sources.joblog import read_log


def explain(log: BinaryIO, say: Words) -> Explanation:
    """Reads the stream once, to its end, in bounded memory."""
    lines = read_log(log)
    signs = [at for at, line in enumerate(lines) if re.search(r"(?i)(?<!\[)(error|failed|fatal)\b", line.text)]
    kind, at = ("error", signs[-1]) if signs else (NO_FAILURE if lines else EMPTY, len(lines) - 1)
    shown = lines[max(0, at - EXCERPT_LINES // 2) :][:EXCERPT_LINES]
    start, end, line = (shown[0].number, shown[-1].number, lines[at].number) if lines else (0, 0, 0)
    return Explanation(
        kind=kind,
        cause=say(f"explain.{kind}.cause", said=lines[at].text.replace("`", "'")[:160] if lines else ""),
        advice=say(f"explain.{kind}.advice"),
        rerun=False,
        line=line,
        excerpt=Excerpt(start=start, end=end, text="\n".join(line.text for line in shown)),
    )
