"""Compares the checklist's boxes with what is known to be true. An unticked box is never a finding."""

from collections.abc import Iterator, Mapping, Sequence

from checks.model.finding import Observation
from checks.model.markdown import Line
from checks.model.policy import Fact
from checks.rules.outline import Block, Form, task_items
from checks.rules.title import TitleReview

Truths = Mapping[Fact, bool | None]  # None or absent where it cannot be verified


def truths(form: Form, blocks: Sequence[Block], title: TitleReview, tests_changed: bool | None) -> Truths:
    states = [form.state(section, blocks) for section in form.sections if section.role == "accuracy"]
    return {
        "title-tag": title.tagged,
        "cherry-pick": title.cherry_picked,
        "tests": tests_changed,
        "accuracy": None if not states or states[0] == "na" else states[0] == "filled",
    }


def no_test_reason(form: Form, blocks: Sequence[Block]) -> str | None:
    """What the author wrote at the item about tests, ticked or not."""
    return next(filter(None, (form.remark(item) for item in _items(blocks) if form.fact(item[0]) == "tests")), None)


def _items(blocks: Sequence[Block]) -> list[list[Line]]:
    lists = (block for block in blocks if block.section and block.section.role == "checklist")
    return task_items([line for block in lists for line in block.lines])


def review_checklist(form: Form, blocks: Sequence[Block], known: Truths) -> Iterator[Observation]:
    untrue = (
        fact
        for item in _items(blocks)
        if item[0].ticked and (fact := form.fact(item[0])) and known.get(fact) is False
        if not (fact == "tests" and form.remark(item))  # the box also stands for "or the reason why not"
    )
    for fact in dict.fromkeys(untrue):
        yield Observation("checklist-untrue", case=fact)
