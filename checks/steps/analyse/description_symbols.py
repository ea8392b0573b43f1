"""Names in a description that are not in the code."""

import re
from collections.abc import Collection, Iterator
from difflib import get_close_matches

from checks.core.markdown_document import MarkdownDocument
from checks.core.observation import Observation

_MOST_NAMES = 50
_LINK = re.compile(r"://\S+|(?<![\w.-])[\w.-]*+[/@][\w./-]+", re.ASCII)
# Only what can hardly be anything else: a call in backticks, an attribute of `self`, or a private name.
_SYMBOL = re.compile(r"`(?:\w+\.)*(\w{3,})\(\)`|\b(?:self|cls)\.(\w{3,})|`(?:\w+\.)*(_[a-zA-Z]\w{2,})`", re.ASCII)
# Any name of several words, which counts only where the change has one much like it.
_COMPOUND = re.compile(r"`(?:\w+\.)*([a-z]\w*_\w+|(?:[A-Z][a-z0-9]+){2,})`", re.ASCII)


def named_symbols(description: MarkdownDocument) -> dict[str, bool]:
    """Each name, with whether it surely means code."""
    text = "\n".join(_LINK.sub(" ", line.raw) for line in description.lines if line.kind == "text" and line.text)
    sure = [name for groups in _SYMBOL.findall(text) for name in groups if name]
    names = dict.fromkeys(_COMPOUND.findall(text), False) | dict.fromkeys(sure, True)
    return dict(list(names.items())[:_MOST_NAMES])


def review_symbols(absent: dict[str, bool], nearby: Collection[str]) -> Iterator[Observation]:
    """`absent` are those in neither the base nor the head, and `nearby` the words of the changed files."""
    for name, sure in absent.items():
        near = get_close_matches(name, nearby, 1, cutoff=0.75 if sure else 0.85)
        if near or sure:
            yield Observation(
                "description-symbol", {"name": name, "near": "".join(near)}, "near" if near else "message"
            )
