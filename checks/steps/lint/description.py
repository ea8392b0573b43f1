"""Checks that each section of a description is there and says something."""

from collections.abc import Iterator, Sequence

from checks.core.observation import Observation
from checks.steps.lint.outline import Block, Form
from checks.steps.lint.policy import Section


def review_description(form: Form, blocks: Sequence[Block], output_paths: Sequence[str]) -> Iterator[Observation]:
    """`output_paths` are the changed files that decide model output."""
    demanded = _demanded_sections(form, blocks)
    for section in form.sections:
        state, facts = form.state(section, blocks), {"section": section.name}
        may_block = section in demanded
        if state == "missing" and section.required:
            yield Observation("description-missing", facts, may_block=may_block)
        elif state == "empty" and section.required:
            case = "may-be-na" if section.allow_na else "message"
            yield Observation("description-empty", facts, case, may_block=may_block)
        elif state == "na" and section.required and not section.allow_na:
            yield Observation("description-empty", facts, "na")
        elif state == "na" and section.role == "accuracy" and output_paths:
            yield Observation("description-accuracy", {**facts, "path": output_paths[0]}, path=output_paths[0])


def _demanded_sections(form: Form, blocks: Sequence[Block]) -> Sequence[Section]:
    """Return the sections whose absence blocks: all of the policy's, or those that the template clearly demands.

    A template clearly demands the sections that it calls required, and that the author says what the change is. The
    author may say that in any section that asks for it, or outside the template's sections.
    """
    if form.policy.sections:
        return form.policy.sections
    demanded = [each.section for each in form.template_sections if each.need == "required"]
    summaries = [each.section for each in form.template_sections if each.need == "summary"]
    own_text = (line for block in blocks if block.section is None for line in block.lines)
    has_summary = any(form.state(section, blocks) in ("filled", "na") for section in summaries)
    if not has_summary and not any(map(form.is_content, own_text)):
        demanded += summaries[:1]
    return demanded
