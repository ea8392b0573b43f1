"""The parts of a title that both title styles use, and the result of checking a title.

The subject is the text after the tags. A reference is the number of a pull request, such as `#123`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from checks.core.observation import Observation

# The spaces, colons and dashes that authors put after a tag, such as the " - " in "[CI] - Run it".
SEPARATOR = re.compile(r"(?:\s|[:：](?!:)|[-–—]+(?=\s|$))*+")
# A tag in ordinary or Chinese brackets, such as "[CI]" or "【CI】", with any separator in front of it.
BRACKETED_TAG = re.compile(
    SEPARATOR.pattern + r"(?P<with_brackets>[\[【［]+(?P<name>[^\[\]【】［］]*\w[^\[\]【】［］]*)[\]】］]+)"
)
# "#123", also with a full-width number sign.
REFERENCE = re.compile(r"[#＃](?P<number>\d+)")


@dataclass(frozen=True)
class TitleReview:
    """The result of checking one title."""

    observations: list[Observation] = field(default_factory=list)
    suggestion: str | None = None
    """A corrected title, or None if there is nothing to correct."""
    has_tag: bool | None = None
    """None if the policy does not ask for tags, or if there is no title."""
    is_valid_cherry_pick: bool | None = None
    """Whether the title has the cherry-pick tag and a reference. None unless the target is a release branch."""


def has_words(subject: str) -> bool:
    """Tell whether a subject holds more than punctuation and references."""
    return re.search(r"\w", REFERENCE.sub("", subject)) is not None


def complete_subject(subject: str, changed_paths: Sequence[str]) -> str:
    """Return `subject`, with a placeholder text in front of it if it has no words."""
    if has_words(subject):
        return subject
    placeholder = "Describe the change"
    if changed_paths:
        placeholder = f"Update {PurePosixPath(changed_paths[0]).name.strip()}"
    return f"{placeholder} {subject}".strip()
