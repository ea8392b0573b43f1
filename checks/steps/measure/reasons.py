"""Finds the reason that an author gives for a measurement that has moved."""

import re
from collections.abc import Collection

from checks.context import RunContext

# Matches `Measurement-Change: the tokenizer is new`, also as an item of a list or in bold.
_REASON_LINE = re.compile(r"^[\s>*_-]*Measurement-Change[*_]*:[*_ \t]*(?P<text>\S.*)", re.IGNORECASE | re.MULTILINE)
# Matches a measurement's name at the start of a reason, as in `gsm8k: the tokenizer is new`.
_LEADING_NAME = re.compile(r"`?(?P<name>\w[\w.+-]*)`?:\s*(?P<reason>.*)")


def find_reason(context: RunContext, name: str, all_names: Collection[str]) -> str | None:
    """A reason is for every measurement, unless it starts with the name of one and a colon."""
    for text in context.author_texts:
        for line in _REASON_LINE.finditer(text):
            reason = line["text"].strip()
            named = _LEADING_NAME.fullmatch(reason)
            if named and named["name"] in all_names:
                reason = named["reason"] if named["name"] == name else ""
            if reason and not reason.startswith("<"):  # `<reason>` is the placeholder from our advice
                return reason
    return None
