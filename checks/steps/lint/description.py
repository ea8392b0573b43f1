"""Checks that a description has each expected section, and that the author wrote something in it."""

from collections.abc import Iterator, Sequence

from checks.core.observation import Observation
from checks.steps.lint.blocks import Block, blocks_of, lines_of
from checks.steps.lint.description_format import DescriptionFormat
from checks.steps.lint.policy import Section


def review_sections(
    expected: DescriptionFormat, blocks: Sequence[Block], changed_accuracy_paths: Sequence[str]
) -> Iterator[Observation]:
    """Yield an observation for each section of the description's `blocks` that is missing or says too little.

    `changed_accuracy_paths` are the changed files that can alter a model's output, according to the policy.
    """
    blocking_sections = _blocking_sections(expected, blocks)
    for section in expected.sections:
        state = expected.section_state(section, blocks)
        facts = {"section": section.name}
        may_block = section in blocking_sections
        if state == "missing" and section.required:
            yield Observation("description-missing", facts, may_block=may_block)
        elif state == "empty" and section.required:
            case = "may-be-na" if section.allow_na else "message"
            yield Observation("description-empty", facts, case, may_block=may_block)
        elif state == "not-applicable" and section.required and not section.allow_na:
            yield Observation("description-empty", facts, case="na")
        elif state == "not-applicable" and section.role == "accuracy" and changed_accuracy_paths:
            path = changed_accuracy_paths[0]
            yield Observation("description-accuracy", facts | {"path": path}, path=path)


def _blocking_sections(expected: DescriptionFormat, blocks: Sequence[Block]) -> Sequence[Section]:
    """Return the sections that fail the run if they are missing or empty. For any other, that is only a warning.

    Every section that the policy lists can fail the run. Sections that were guessed from a template can do so only
    if the template calls them required, or if the author has not said anywhere what the change is.
    """
    if expected.policy.sections:
        return expected.policy.sections

    required_sections = []
    summary_sections = []
    for inferred in expected.template_sections:
        if inferred.importance == "required":
            required_sections.append(inferred.section)
        elif inferred.importance == "summary":
            summary_sections.append(inferred.section)

    summary_states = {expected.section_state(section, blocks) for section in summary_sections}
    has_summary = "filled" in summary_states or "not-applicable" in summary_states
    lines_outside_sections = lines_of(blocks_of(None, blocks))
    if has_summary or any(expected.is_content(line) for line in lines_outside_sections):
        return required_sections
    return required_sections + summary_sections[:1]
