"""The sentences that reports are made of, in English or Chinese.

Steps describe what they want to say as data (`Message`, `NameList`, `Clauses`). A `MessageCatalog` turns that into
text when the report is built, so the steps do not depend on the language or on a repository's own wording.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import Literal

Lang = Literal["en", "zh"]
DEFAULT_NAMES_SHOWN = 3


class Message:
    """A sentence that has not been rendered yet: its key, and its *facts*, which fill in its `$name` fields."""

    def __init__(self, key: str, /, **facts: object) -> None:
        self.key = key
        self.facts = facts


@dataclass(frozen=True)
class NameList:
    """Names that are rendered as code, such as "`a`, `b` and 4 more"."""

    names: Sequence[str]
    limit: int = DEFAULT_NAMES_SHOWN


@dataclass(frozen=True)
class Clauses:
    """Messages that are rendered as the clauses of one sentence."""

    parts: Sequence[Message]


Phrase = Message | NameList | Clauses


@dataclass(frozen=True)
class MessageCatalog:
    """Every sentence of one language, by dotted key. Code and templates name it `say`: `say("verdict.pass")`."""

    lang: Lang
    sentences: Mapping[str, str]

    def __call__(self, key: str, /, **facts: object) -> str:
        """Return a sentence with its `$name` fields filled in. If `count` is 1, the key `KEY-one` is preferred."""
        singular_key = f"{key}-one"
        if facts.get("count") == 1 and singular_key in self.sentences:
            key = singular_key
        values = {name: self.render(value) for name, value in facts.items()}
        return Template(self.sentences[key]).safe_substitute(values)

    def render(self, value: object) -> str:
        """Return the text of a `Phrase`, or `str(value)` for anything else."""
        if isinstance(value, Message):
            return self(value.key, **value.facts)
        if isinstance(value, NameList):
            return self.some(value.names, value.limit)
        if isinstance(value, Clauses):
            return self("list.clauses").join(self.render(part) for part in value.parts)
        return str(value)

    def some(self, names: Sequence[str], limit: int = DEFAULT_NAMES_SHOWN) -> str:
        """Return the first `limit` names as code, followed by the number of names that are left out."""
        return self.listed([f"`{name}`" for name in names], limit)

    def listed(self, items: Sequence[str], limit: int) -> str:
        """Return the first `limit` items, followed by the number of items that are left out."""
        shown = self("list.separator").join(items[:limit])
        if len(items) <= limit:
            return shown
        return self("list.more", names=shown, count=len(items) - limit)
