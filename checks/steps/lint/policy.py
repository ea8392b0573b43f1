"""The policy's `[title]` and `[description]` tables."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from checks.core.policy_types import (
    ONE_OR_MANY,
    Heading,
    Patterns,
    PolicyKeys,
    PolicyTable,
    Regex,
    Tag,
    Texts,
    expand_string,
)

Tags = Annotated[tuple[Tag, ...], ONE_OR_MANY]
Fact = Literal["cherry-pick", "title-tag", "formatted", "accuracy", "tests"]
_FACTS: dict[Fact, str] = {
    "cherry-pick": r"cherry.?pick",
    "title-tag": r"\btags?\b.*\btitle\b|\btitle\b.*\btags?\b",
    "formatted": r"pre-commit",
    "accuracy": r"\baccuracy\b|精度",
    "tests": r"\b(add|added|wrote|written|included?)\b.{0,40}\btests?\b|\btests?\b.{0,20}\badded\b|单元?测",
}


class TitlePolicy(PolicyTable):
    style: Literal["none", "tags", "conventional"] = "none"
    tags: Tags = ()
    extra_tags: Tags = ()
    aliases: dict[str, Tag] = Field(default={})
    keywords: dict[Tag, Regex] = Field(default={})
    default_tag: Tag | None = None
    release_branches: Patterns = ()
    cherry_pick_tag: Tag = "Cherry-Pick"

    @property
    def listed(self) -> tuple[str, ...]:
        return self.tags + self.extra_tags

    @model_validator(mode="after")
    def _has_tags(self) -> Self:
        if self.style != "none" and not self.listed:
            raise ValueError(f'the style "{self.style}" needs `tags`')
        return self


class Section(PolicyTable):
    name: Heading
    aliases: Texts = ()
    hint: str = ""
    role: Literal["text", "motivation", "changes", "accuracy", "checklist"] = "text"
    allow_na: bool = False
    required: bool = True


class DescriptionPolicy(PolicyTable):
    sections: Annotated[tuple[Annotated[Section, expand_string(lambda name: {"name": name})], ...], ONE_OR_MANY] = ()
    checklist: Texts = ()
    accuracy_paths: Patterns = ()
    hints: Annotated[tuple[Regex, ...], ONE_OR_MANY] = ()
    na: Texts = ("N/A", "NA", "Not applicable", "None", "No", "No need", "Not needed", "无", "不需要", "不涉及", "-")
    facts: Annotated[dict[Fact, Regex], AfterValidator(lambda own: _FACTS | own)] = _FACTS


class LintKeys(PolicyKeys):
    title: TitlePolicy = Field(default_factory=TitlePolicy)
    description: DescriptionPolicy = Field(default_factory=DescriptionPolicy)
