"""Compares the checklist's boxes with what is known to be true. An unticked box is never a finding."""

import re
from collections.abc import Iterator, Mapping, Sequence

from checks.core.markdown_document import MarkdownLine
from checks.core.observation import Observation
from checks.steps.lint.outline import Block, Form, task_items
from checks.steps.lint.policy import DescriptionPolicy, Fact
from checks.steps.lint.title import TitleReview

Truths = Mapping[Fact, bool | None]  # None or absent where it cannot be verified

# A box that is worded with these words alone claims the fact and nothing more.
_PLAIN_WORDS: Mapping[Fact, str] = {
    "tests": "add added are been have i include included new or test tests unit updated ve were written wrote "
    "添加单元测试 添加了单元测试 添加单测",
    "title-tag": "a add an at has in least one pr starts tag tags the title to with",
    "accuracy": "accuracy are given provide provided result results the 提供精度结果",
}
# An author may tick such a box about tests although no test changed.
_CONDITIONAL = re.compile(r"\b(?:if|where|when|unless|as (?:needed|appropriate))\b|\badded to\b", re.IGNORECASE)


def truths(form: Form, blocks: Sequence[Block], title: TitleReview, tests_added: bool | None) -> Truths:
    states = [form.state(section, blocks) for section in form.sections if section.role == "accuracy"]
    return {
        "title-tag": title.tagged,
        "cherry-pick": title.cherry_picked,
        "tests": tests_added,
        "accuracy": None if not states or states[0] == "na" else states[0] == "filled",
    }


def is_verified(form: Form, box: MarkdownLine, known: Truths) -> bool:
    """Tell whether everything that a box claims is known to be true.

    That a box is about tests is not enough: a new test does not show that "tests pass" or "tests cover every new API".
    """
    fact = form.fact(box)
    if fact is None or not known.get(fact):
        return False
    policy = form.policy
    defined_by_policy = box.text in policy.checklist or policy.facts[fact] != DescriptionPolicy().facts[fact]
    if defined_by_policy or fact == "cherry-pick":  # only a policy with release branches makes that fact known
        return True
    words = re.findall(r"\w+", " ".join(form.statements(box)).lower())
    return set(words) <= set(_PLAIN_WORDS[fact].split())


def no_test_reason(form: Form, blocks: Sequence[Block]) -> str | None:
    """What the author wrote at the item about tests, ticked or not."""
    return next(filter(None, (form.remark(item) for item in _items(blocks) if form.fact(item[0]) == "tests")), None)


def _items(blocks: Sequence[Block]) -> list[list[MarkdownLine]]:
    lists = (block for block in blocks if block.section and block.section.role == "checklist")
    return task_items([line for block in lists for line in block.lines])


def review_checklist(form: Form, blocks: Sequence[Block], known: Truths) -> Iterator[Observation]:
    untrue = []
    for item in _items(blocks):
        box, fact = item[0], form.fact(item[0])
        if not box.ticked or fact is None or known.get(fact) is not False:
            continue
        if fact == "tests" and form.remark(item):  # the box also stands for "or the reason why not"
            continue
        if fact == "tests" and _CONDITIONAL.search(" ".join(form.statements(box))):
            continue
        untrue.append(fact)
    for fact in dict.fromkeys(untrue):
        yield Observation("checklist-untrue", case=fact)
