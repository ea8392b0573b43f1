"""Which listed tag an author meant, and which tags a change's wording and paths suggest."""

import re
import unicodedata
from collections.abc import Sequence

from checks.steps.lint.policy import TitlePolicy

_SHORTEST_MISSPELLABLE = 4  # `GPU` is no slip for `XPU`, nor `CE` for `CI`
_MOST_SUGGESTED = 3


def folded(text: str) -> str:
    """`text` without case, spacing, width or punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold()))


def meant(written: str, policy: TitlePolicy) -> str | None:
    """The listed tag that `written` is or stands for. None for a new tag."""
    if written in policy.listed:
        return written
    known = {folded(alias): tag for alias, tag in policy.aliases.items()}
    known |= {folded(tag): tag for tag in (policy.cherry_pick_tag, *policy.listed)}
    key = folded(written)
    if key in known:
        return known[key]
    near = {tag for name, tag in known.items() if len(name) >= _SHORTEST_MISSPELLABLE and _one_slip(key, name)}
    return near.pop() if len(near) == 1 else None


def _one_slip(a: str, b: str) -> bool:
    """Whether one letter added, dropped, changed or swapped with its neighbour turns `a` into `b`."""
    at = next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    a, b = a[at:], b[at:]
    return a[1:] == b[1:] or a[1:] == b or a == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:])


def inferred(wording: str, areas: Sequence[str], policy: TitlePolicy) -> list[str]:
    """Listed tags for a title that has none. Never empty."""
    # ASCII word boundaries, so that `mtp` is found in `修复mtp的问题`.
    said = [tag for tag, pattern in policy.keywords.items() if re.search(pattern, wording, re.IGNORECASE | re.ASCII)]
    tags = [tag for tag in dict.fromkeys([*said[:1], *areas[:1], *said[1:]]) if tag in policy.listed]
    fallback = policy.default_tag if policy.default_tag in policy.listed else policy.listed[-1]
    return tags[:_MOST_SUGGESTED] or [fallback]
