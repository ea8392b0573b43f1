"""Works out from a repository's pull-request template which sections a description should have.

Few templates say which of their sections are optional, so this module has to go by their wording.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from checks.core.markdown_document import MarkdownDocument, MarkdownLine
from checks.steps.lint.blocks import normalize_heading
from checks.steps.lint.policy import Section, SectionRole

# A section with more visible text than this is something for the author to read, and not a question to answer.
_MAX_QUESTION_CHARACTERS = 200

# Whole headings such as "Changes" or "Summary of changes".
_CHANGES_HEADING = re.compile(
    r"(?:proposed |summary of )?(?:changes?|modifications?)(?: made| proposed)?", re.IGNORECASE
)
# Headings such as "Motivation" or "What does this do?", but not "Test description" or "Release summary".
_MOTIVATION_HEADING = re.compile(
    r"^(?!.*\b(?:check ?list|tests?|testing|release|changelog)\b).*"
    r"(?:\b(?:motivation|description|summary|purpose|overview|rationale|justification|why)\b"
    r"|\bwhat (?:does|do|this|changed|changes|problem)\b|动机|描述)",
    re.IGNORECASE,
)
# Headings such as "Any other comments?", "Related issues" or "Screenshots".
_USUALLY_OPTIONAL_HEADING = re.compile(
    r"^\W*(?:if|any\w*|are there)\b|\b(?:additional|other|further|notes?|comments?|related|references?|linked|issues?"
    r"|screenshots?|breaking|review(?:ers?)?|thanks?)\b",
    re.IGNORECASE,
)
# Headings such as "Test plan (required)". The Chinese word for "required" must not be negated.
_REQUIRED_HEADING = re.compile(r"[(\[（]\W*(?:required|mandatory)\W*[)\]）]|(?<![非不])(?<!不是)必填", re.IGNORECASE)
# "Optional", "if applicable", "delete this section", "leave this blank".
_SAYS_OPTIONAL = re.compile(
    r"optional|not (?:required|mandatory)|(?:if|where|when) (?:applicable|any|appropriate|relevant|needed|necessary)"
    r"|\b(?:remove|delete|skip|omit) (?:this|the) section|\bleave (?:\w+ ){0,2}(?:blank|empty)"
    r"|可选|选填|(?:非|不是?)必填",
    re.IGNORECASE,
)
# "Required.", "This section is mandatory", "Do not delete this section".
_SAYS_REQUIRED = re.compile(
    r"^\W*(?:required|mandatory)\s*(?:[.:!)\]*]|-->|$)"
    r"|\bthis (?:section|field) is (?:required|mandatory)(?! (?:if|only|when|for)\b)"
    r"|\b(?:do not|don't|never) (?:remove|delete|skip) this section|(?<![非不])(?<!不是)必填",
    re.IGNORECASE | re.MULTILINE,
)
# "Only for UI changes", "otherwise delete it".
_SAYS_CONDITIONAL = re.compile(r"\bonly (?:for|if|when)\b|\botherwise,? (?:remove|delete|skip|omit)\b", re.IGNORECASE)
# "<!-- If a model wrote any of it, ..."
_STARTS_WITH_IF = re.compile(r"\W*if\b", re.IGNORECASE)

Importance = Literal[
    "required",  # the template says that the section is required
    "summary",  # the section asks what the change is, or why it is made
    "expected",  # any other section that does not look optional
    "optional",
]


@dataclass(frozen=True)
class TemplateSection:
    section: Section
    importance: Importance


@dataclass
class _SectionText:
    heading: MarkdownLine
    body: list[MarkdownLine] = field(default_factory=list)


def read_template_sections(template: MarkdownDocument) -> list[TemplateSection]:
    """Return a section for each of the template's outermost headings. Of a repeated heading, the last one counts."""
    section_headings = _section_headings(template)
    texts_by_name: dict[str, _SectionText] = {}
    current = None
    for line in template.lines:
        if line in section_headings:
            current = _SectionText(line)
            texts_by_name[normalize_heading(line.text)] = current
        elif current is not None:
            current.body.append(line)
    return [_describe_section(text.heading, text.body) for text in texts_by_name.values()]


def _section_headings(template: MarkdownDocument) -> set[MarkdownLine]:
    """Return the outermost headings of a template, not counting a heading that is the title of the whole page."""
    headings = [line for line in template.lines if line.kind == "heading" and normalize_heading(line.text)]
    if not headings:
        return set()
    first, *others = headings
    has_page_title = len(others) > 1 and all(first.level < heading.level for heading in others)
    if not has_page_title:
        return _outermost(headings)
    if _asks_for_summary(first) and not any(_asks_for_summary(heading) for heading in others):
        return {first} | _outermost(others)  # no other section asks what the change is, so the title is a section too
    return _outermost(others)


def _outermost(headings: Sequence[MarkdownLine]) -> set[MarkdownLine]:
    level = min(heading.level for heading in headings)
    return {heading for heading in headings if heading.level == level}


def _describe_section(heading: MarkdownLine, body: Sequence[MarkdownLine]) -> TemplateSection:
    importance = _importance(heading, body)
    policy_table = {
        "name": _section_name(heading),
        "role": "checklist" if _has_checkboxes(body) else _role(heading),
        "allow-na": True,  # a template has no way to say that "N/A" is not enough
        "required": importance != "optional",
    }
    return TemplateSection(Section.model_validate(policy_table), importance)


def _section_name(heading: MarkdownLine) -> str:
    return heading.text.strip("*_:： ")


def _role(heading: MarkdownLine) -> SectionRole:
    name = _section_name(heading)
    if _CHANGES_HEADING.fullmatch(name):
        return "changes"
    if _MOTIVATION_HEADING.search(name):
        return "motivation"
    return "text"


def _asks_for_summary(heading: MarkdownLine) -> bool:
    return _role(heading) in ("changes", "motivation")


def _has_checkboxes(body: Sequence[MarkdownLine]) -> bool:
    return any(line.kind == "task" for line in body)


def _importance(heading: MarkdownLine, body: Sequence[MarkdownLine]) -> Importance:
    # The raw lines include HTML comments, which is where most templates put their instructions.
    instructions = "\n".join(line.raw for line in body if line.kind != "task")
    says_required = _SAYS_REQUIRED.search(instructions) and not _SAYS_CONDITIONAL.search(instructions)
    if says_required or _REQUIRED_HEADING.search(heading.raw):
        return "required"
    if _SAYS_OPTIONAL.search(heading.raw):
        return "optional"
    if _asks_for_summary(heading):
        return "summary"  # an "if applicable" in its instructions is about a detail, such as a link to an issue
    if _STARTS_WITH_IF.match(instructions) or _SAYS_OPTIONAL.search(instructions):
        return "optional"
    if _USUALLY_OPTIONAL_HEADING.search(heading.text):
        return "optional"
    visible_characters = sum(len(line.text) for line in body)
    if visible_characters > _MAX_QUESTION_CHARACTERS and not _has_checkboxes(body):
        return "optional"
    return "expected"
