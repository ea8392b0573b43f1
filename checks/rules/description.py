"""Checks that each section of a description is there and says something."""

from collections.abc import Iterator, Sequence

from checks.model.finding import Observation
from checks.rules.outline import Block, Form


def review_description(form: Form, blocks: Sequence[Block], output_paths: Sequence[str]) -> Iterator[Observation]:
    """`output_paths` are the changed files that decide model output."""
    for section in form.sections:
        state, facts = form.state(section, blocks), {"section": section.name}
        if state == "missing" and section.required:
            yield Observation("description-missing", facts)
        elif state == "empty" and section.required:
            yield Observation("description-empty", facts, "may-be-na" if section.allow_na else "message")
        elif state == "na" and section.required and not section.allow_na:
            yield Observation("description-empty", facts, "na")
        elif state == "na" and section.role == "accuracy" and output_paths:
            yield Observation("description-accuracy", {**facts, "path": output_paths[0]}, path=output_paths[0])
