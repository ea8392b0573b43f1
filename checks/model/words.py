"""Every sentence of a report, in one language."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import Literal

Lang = Literal["en", "zh"]


@dataclass(frozen=True)
class Words:
    """Sentences by dotted key, with `$name` fields. Where `count` is 1, a key ending in `-one` is preferred."""

    lang: Lang
    sentences: Mapping[str, str]

    def __call__(self, key: str, /, **facts: object) -> str:
        if facts.get("count") == 1 and f"{key}-one" in self.sentences:
            key = f"{key}-one"
        return Template(self.sentences[key]).safe_substitute(facts)

    def some(self, names: Sequence[str], limit: int = 3) -> str:
        """The first few names as code, and how many more there are."""
        return self.listed([f"`{name}`" for name in names], limit)

    def listed(self, items: Sequence[str], limit: int) -> str:
        shown = self("list.separator").join(items[:limit])
        return self("list.more", names=shown, count=len(items) - limit) if len(items) > limit else shown
