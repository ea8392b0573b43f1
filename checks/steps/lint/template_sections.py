"""Works out from a repository's pull-request template which sections a description should have.

Few templates say which of their sections are optional, so the wording is all that there is to go by.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from checks.core.markdown_document import MarkdownLine
from checks.steps.lint.policy import Section

MAX_PROMPT_CHARACTERS = 200  # more visible text than this under a heading is something to read, not a question

_ASKS_FOR_CHANGES = re.compile(r"(proposed |summary of )?(changes?|modifications?)( made| proposed)?", re.IGNORECASE)
_ASKS_FOR_MOTIVATION = re.compile(
    r"^(?!.*\b(?:check ?list|tests?|testing|release|changelog)\b).*"
    r"(?:\b(?:motivation|description|summary|purpose|overview|rationale|justification|why)\b"
    r"|\bwhat (?:does|do|this|changed|changes|problem)\b|动机|描述)",
    re.IGNORECASE,
)
_SAYS_OPTIONAL = re.compile(
    r"optional|not (?:required|mandatory)|(?:if|where|when) (?:applicable|any|appropriate|relevant|needed|necessary)"
    r"|\b(?:remove|delete|skip|omit) (?:this|the) section|\bleave (?:\w+ ){0,2}(?:blank|empty)"
    r"|可选|选填|(?:非|不是?)必填",
    re.IGNORECASE,
)
_USUALLY_OPTIONAL_HEADING = re.compile(
    r"^\W*(?:if|any\w*|are there)\b|\b(?:additional|other|further|notes?|comments?|related|references?|linked|issues?"
    r"|screenshots?|breaking|review(?:ers?)?|thanks?)\b",
    re.IGNORECASE,
)
_REQUIRED_HEADING = re.compile(r"[(\[（]\W*(?:required|mandatory)\W*[)\]）]|(?<![非不])(?<!不是)必填", re.IGNORECASE)
_SAYS_REQUIRED = re.compile(
    r"^\W*(?:required|mandatory)\s*(?:[.:!)\]*]|-->|$)"
    r"|\bthis (?:section|field) is (?:required|mandatory)(?! (?:if|only|when|for)\b)"
    r"|\b(?:do not|don't|never) (?:remove|delete|skip) this section|(?<![非不])(?<!不是)必填",
    re.IGNORECASE | re.MULTILINE,
)
_SAYS_CONDITIONAL = re.compile(r"\bonly (?:for|if|when)\b|\botherwise,? (?:remove|delete|skip|omit)\b", re.IGNORECASE)

# A "required" section is one that the template says is required. A "summary" asks what the change is or why it is
# made. An "expected" section is any other that does not look optional.
Need = Literal["required", "summary", "expected", "optional"]


@dataclass(frozen=True)
class TemplateSection:
    section: Section
    need: Need


def template_section(heading: MarkdownLine, body: Sequence[MarkdownLine]) -> TemplateSection:
    """Describe the section of a template that has this heading and body. N/A fills any of them."""
    name, role, need = _title(heading), _role(heading), _need(heading, body)
    if any(line.kind == "task" for line in body):
        role = "checklist"
    section = Section.model_validate({"name": name, "role": role, "allow-na": True, "required": need != "optional"})
    return TemplateSection(section, need)


def asks_for_summary(heading: MarkdownLine) -> bool:
    return _role(heading) != "text"


def _title(heading: MarkdownLine) -> str:
    return heading.text.strip("*_:： ")


def _role(heading: MarkdownLine) -> str:
    if _ASKS_FOR_CHANGES.fullmatch(_title(heading)):
        return "changes"
    if _ASKS_FOR_MOTIVATION.search(_title(heading)):
        return "motivation"
    return "text"


def _need(heading: MarkdownLine, body: Sequence[MarkdownLine]) -> Need:
    instructions = "\n".join(line.raw for line in body if line.kind != "task")  # with the text of comments
    says_required = _SAYS_REQUIRED.search(instructions) and not _SAYS_CONDITIONAL.search(instructions)
    if _REQUIRED_HEADING.search(heading.raw) or says_required:
        return "required"
    if _SAYS_OPTIONAL.search(heading.raw):
        return "optional"
    if asks_for_summary(heading):
        return "summary"  # an "if applicable" under it is about some detail, such as a link to an issue
    is_conditional = re.match(r"\W*if\b", instructions, re.IGNORECASE)
    if is_conditional or _SAYS_OPTIONAL.search(instructions) or _USUALLY_OPTIONAL_HEADING.search(heading.text):
        return "optional"
    has_boxes = any(line.kind == "task" for line in body)
    visible_characters = sum(len(line.text) for line in body)
    if not has_boxes and visible_characters > MAX_PROMPT_CHARACTERS:
        return "optional"
    return "expected"
