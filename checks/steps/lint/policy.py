"""The policy's `[title]` and `[description]` tables. docs/policy.md describes them for users."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from checks.core.paths import PathSet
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

# What an item of a checklist can claim, such as "tests were added". All but "formatted" can be verified.
Fact = Literal["cherry-pick", "title-tag", "formatted", "accuracy", "tests"]
# An item claims the first fact whose pattern it matches, in any case.
DEFAULT_FACT_PATTERNS: dict[Fact, str] = {
    "cherry-pick": r"cherry.?pick",
    "title-tag": r"\btags?\b.*\btitle\b|\btitle\b.*\btags?\b",  # "The title has a tag"
    "formatted": r"pre-commit",
    "accuracy": r"\baccuracy\b|精度",
    # "I added unit tests", "Tests are added"
    "tests": r"\b(add|added|wrote|written|included?)\b.{0,40}\btests?\b|\btests?\b.{0,20}\badded\b|单元?测",
}

SectionRole = Literal["text", "motivation", "changes", "accuracy", "checklist"]


class TitlePolicy(PolicyTable):
    style: Literal["none", "tags", "conventional"] = "none"
    """The style "tags" is `[BugFix] Subject`, and "conventional" is `fix(scope): subject`."""
    tags: Tags = ()
    extra_tags: Tags = ()
    """More tags, for a policy that adds to a preset's list instead of replacing it."""
    aliases: dict[str, Tag] = Field(default={})
    """Other names that authors use for a tag."""
    keywords: dict[Tag, Regex] = Field(default={})
    """A tag is suggested for a title that matches its pattern."""
    default_tag: Tag | None = None
    """The tag that is suggested when neither the title's words nor the changed files point to one."""
    release_branches: Patterns = ()
    cherry_pick_tag: Tag = "Cherry-Pick"

    @property
    def listed(self) -> tuple[str, ...]:
        """Every tag that the policy lists."""
        return self.tags + self.extra_tags

    def is_release_branch(self, branch: str | None) -> bool:
        if branch is None:
            return False
        # The leading slash anchors a pattern, so that `release/**` does not match `mine/release/2.6`.
        return branch in PathSet(f"/{pattern}" for pattern in self.release_branches)

    @model_validator(mode="after")
    def _require_tags(self) -> Self:
        if self.style != "none" and not self.listed:
            raise ValueError(f'the style "{self.style}" needs `tags`')
        return self


class Section(PolicyTable):
    """A section that a description should have."""

    name: Heading
    aliases: Texts = ()
    """Other headings that count as this section."""
    hint: str = ""
    """A question for the author, which the generated pull-request template shows as a comment."""
    role: SectionRole = "text"
    """What the section is about, which decides how the suggested description fills it."""
    allow_na: bool = False
    """Whether "N/A" is enough to fill the section."""
    required: bool = True


def _add_default_fact_patterns(patterns: dict[Fact, str]) -> dict[Fact, str]:
    return DEFAULT_FACT_PATTERNS | patterns


# In the policy, a section is either a table or just its name.
_SectionOrName = Annotated[Section, expand_string(lambda name: {"name": name})]


class DescriptionPolicy(PolicyTable):
    sections: Annotated[tuple[_SectionOrName, ...], ONE_OR_MANY] = ()
    """If there are none, the sections are read from the repository's pull-request template."""
    checklist: Texts = ()
    """The checklist items of the generated pull-request template."""
    accuracy_paths: Patterns = ()
    """The files that can alter a model's output. A change to one of them should come with accuracy results."""
    hints: Annotated[tuple[Regex, ...], ONE_OR_MANY] = ()
    """Patterns for lines that are a template's instructions, and so do not count as the author's text."""
    na: Texts = ("N/A", "NA", "Not applicable", "None", "No", "No need", "Not needed", "无", "不需要", "不涉及", "-")
    """The answers that mean "not applicable"."""
    facts: Annotated[dict[Fact, Regex], AfterValidator(_add_default_fact_patterns)] = DEFAULT_FACT_PATTERNS
    """For each fact, the pattern that recognises a checklist item which claims it."""


class LintKeys(PolicyKeys):
    """The top-level keys of the policy that belong to the lint step."""

    title: TitlePolicy = Field(default_factory=TitlePolicy)
    description: DescriptionPolicy = Field(default_factory=DescriptionPolicy)
