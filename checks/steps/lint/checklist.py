"""Compares the ticked boxes of a description's checklist with what is known about the pull request.

A fact is something that a box can claim, such as "tests were added". A box that is not ticked is never a finding.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from checks.core.markdown_document import MarkdownLine
from checks.core.observation import Observation
from checks.steps.lint.blocks import Block, ChecklistItem, checklist_items, lines_of
from checks.steps.lint.description_format import DescriptionFormat
from checks.steps.lint.policy import DEFAULT_FACT_PATTERNS, Fact
from checks.steps.lint.text import normalize
from checks.steps.lint.title_parts import TitleReview

# Whether each fact is true. A fact that cannot be verified is None, or is left out.
KnownFacts = Mapping[Fact, bool | None]

# A box that uses only these words claims its fact and nothing more.
_PLAIN_WORDS: Mapping[Fact, str] = {
    "tests": "add added are been have i include included new or test tests unit updated ve were written wrote "
    "添加单元测试 添加了单元测试 添加单测",
    "title-tag": "a add an at has in least one pr starts tag tags the title to with",
    "accuracy": "accuracy are given provide provided result results the 提供精度结果",
}
# A condition, as in "I added tests if needed" or "New functions are added to the tests". An author may rightly tick
# such a box although no test changed.
_CONDITION = re.compile(r"\b(?:if|where|when|unless|as (?:needed|appropriate))\b|\badded to\b", re.IGNORECASE)
# The end of a sentence, a dash between spaces, an opening parenthesis or a colon.
_CLAUSE_BOUNDARY = re.compile(r"(?<=[.!?;])\s+|(?<=[。；])|\s[-–—]\s|[(（:：]")


def find_known_facts(
    expected: DescriptionFormat, blocks: Sequence[Block], title: TitleReview, adds_tests: bool | None
) -> KnownFacts:
    return {
        "title-tag": title.has_tag,
        "cherry-pick": title.is_valid_cherry_pick,
        "tests": adds_tests,
        "accuracy": _has_accuracy_results(expected, blocks),
    }


def review_checklist(expected: DescriptionFormat, blocks: Sequence[Block], known: KnownFacts) -> Iterator[Observation]:
    """Yield one observation for each fact that a ticked box claims although it is known to be false."""
    reported = set()
    for item in _items_in_checklists(blocks):
        fact = expected.claimed_fact(item.box)
        if not item.box.ticked or fact is None or fact in reported or known.get(fact) is not False:
            continue
        if fact == "tests" and _may_be_ticked_without_tests(expected, item):
            continue
        reported.add(fact)
        yield Observation("checklist-untrue", case=fact)


def can_be_ticked(expected: DescriptionFormat, box: MarkdownLine, known: KnownFacts) -> bool:
    """Tell whether everything that a box claims is known to be true.

    It is not enough that the box is about a true fact. A new test does not show that "tests were added and pass".
    """
    fact = expected.claimed_fact(box)
    if fact is None or not known.get(fact):
        return False
    policy = expected.policy
    is_defined_by_policy = box.text in policy.checklist or policy.facts[fact] != DEFAULT_FACT_PATTERNS[fact]
    if is_defined_by_policy:
        return True
    if fact == "cherry-pick":  # this fact is known only if the policy names release branches, which defines it too
        return True
    words = re.findall(r"\w+", _claim(expected, box).lower())
    return set(words) <= set(_PLAIN_WORDS[fact].split())


def reason_for_no_tests(expected: DescriptionFormat, blocks: Sequence[Block]) -> str | None:
    """Return what the author added to the checklist's item about tests, whether or not its box is ticked."""
    for item in _items_in_checklists(blocks):
        if expected.claimed_fact(item.box) != "tests":
            continue
        remark = _author_remark(expected, item)
        if remark:
            return remark
    return None


def _items_in_checklists(blocks: Sequence[Block]) -> list[ChecklistItem]:
    return checklist_items(lines_of(block for block in blocks if block.is_checklist))


def _has_accuracy_results(expected: DescriptionFormat, blocks: Sequence[Block]) -> bool | None:
    """Return None if no section asks for accuracy results, or if the author says that they do not apply."""
    sections = [section for section in expected.sections if section.role == "accuracy"]
    if not sections:
        return None
    state = expected.section_state(sections[0], blocks)
    if state == "not-applicable":
        return None
    return state == "filled"


def _may_be_ticked_without_tests(expected: DescriptionFormat, item: ChecklistItem) -> bool:
    """Tell whether the item about tests has a condition, or the author's reason for adding none."""
    has_condition = _CONDITION.search(_claim(expected, item.box)) is not None
    return has_condition or bool(_author_remark(expected, item))


def _claim(expected: DescriptionFormat, box: MarkdownLine) -> str:
    """Return the text of a box, without the clauses that the policy lists as hints for the author."""
    clauses = [clause.strip() for clause in _CLAUSE_BOUNDARY.split(box.text)]
    return " ".join(clause for clause in clauses if normalize(clause) and not expected.matches_policy_hint(clause))


def _author_remark(expected: DescriptionFormat, item: ChecklistItem) -> str:
    """Return what the author added to an item, at the end of its line or below it."""
    parts = []
    for clause in _clauses_after_claim(expected, item.box):
        if normalize(clause) and not expected.is_hint(clause):
            parts.append(clause)
    parts += [line.text for line in item.lines_below if expected.is_content(line)]
    return " ".join(parts).strip(" .,:，：()（）")


def _clauses_after_claim(expected: DescriptionFormat, box: MarkdownLine) -> list[str]:
    """Return the text of a box after the template's wording. If the box is reworded, skip its first clause."""
    for template_item in expected.template_checklist:
        wording = template_item.box.text.rstrip(".")
        if wording and box.text.startswith(wording):
            return [box.text.removeprefix(wording)]
    return _CLAUSE_BOUNDARY.split(box.text)[1:]
