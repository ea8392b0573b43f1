"""Applies `# checks: ignore[rule] reason` comments, which turn a finding into a note."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

from checks.core.observation import Observation
from checks.core.rule import RuleCatalog

_IGNORE_COMMENT = re.compile(
    r"(?:#|//)\s*checks:\s*ignore\s*\[(?P<names>[^\]]*)\][\s:,-]*(?P<reason>.*)", re.IGNORECASE
)


def apply_ignore_comments(
    observations: Iterable[Observation], rules: RuleCatalog, read_source: Callable[[str], str]
) -> Iterator[Observation]:
    """Replace each observation that a comment silences with a `code-silenced` note.

    The comment must give a reason. If it gives none, the observation stays and its advice asks for one.
    """
    for observation in observations:
        if not (rules[observation.rule].can_be_ignored and observation.path and observation.line):
            yield observation
            continue
        # A comment may name our rule, or the code of the tool that found the problem, such as ruff's `F401`.
        names = {observation.rule, str(observation.facts.get("code", observation.rule)).lower()}
        reasons = _reasons_given(read_source(observation.path), observation.line, names)
        if not reasons:
            yield observation
        elif not any(reasons):
            yield replace(observation, fix="silence.needs-reason")
        else:
            facts = {"rule": observation.rule, "reason": max(reasons)}
            yield Observation("code-silenced", facts, path=observation.path, line=observation.line, may_block=False)


def _reasons_given(source: str, line_number: int, names: set[str]) -> list[str]:
    """Return the reason of each comment that ignores one of `names`, on a line or in the comments directly above it."""
    *lines_above, line = source.split("\n")[:line_number]
    comments_above = takewhile(lambda text: text.lstrip().startswith(("#", "//")), reversed(lines_above))
    reasons = []
    for text in (line, *comments_above):
        comment = _IGNORE_COMMENT.search(text)
        if comment and names.intersection(re.findall(r"[\w-]+", comment["names"].lower())):
            reasons.append(comment["reason"].strip())
    return reasons
