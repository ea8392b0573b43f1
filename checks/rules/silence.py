"""`# checks: ignore[rule] reason`, on a finding's line or in the comments above it, makes a note of that finding."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

from checks.model.finding import Observation

_SILENCER = re.compile(r"(?:#|//)\s*checks:\s*ignore\s*\[([^\]]*)\][\s:,-]*(.*)", re.IGNORECASE)
_SILENCEABLE = ("code-", "mutant-")


def silenced(observations: Iterable[Observation], source: Callable[[str], str]) -> Iterator[Observation]:
    for seen in observations:
        if not (seen.rule.startswith(_SILENCEABLE) and seen.path and seen.line):
            yield seen
            continue
        *above, own = source(seen.path).split("\n")[: seen.line]
        comments = takewhile(lambda line: line.lstrip().startswith(("#", "//")), reversed(above))
        names = {seen.rule, str(seen.facts.get("code", seen.rule)).lower()}
        matches = filter(None, map(_SILENCER.search, (own, *comments)))
        reasons = [match[2].strip() for match in matches if names & set(re.findall(r"[\w-]+", match[1].lower()))]
        if not any(reasons):
            yield replace(seen, fix="silence.needs-reason") if reasons else seen
        else:
            facts = {"rule": seen.rule, "reason": max(reasons)}
            yield Observation("code-silenced", facts, path=seen.path, line=seen.line, may_block=False)
