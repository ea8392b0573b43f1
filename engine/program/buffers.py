"""Assigns each value of a program to a buffer, and reuses a buffer once its value has been read for the last time."""

from collections import defaultdict
from dataclasses import dataclass

from engine.config import StepBudget
from engine.config.cache import ITEM_BYTES
from engine.program.ops import Program, Value, values_of


@dataclass(frozen=True)
class BufferPlan:
    shapes: tuple[tuple[int, int], ...]  # the rows and width of each buffer
    index: dict[Value, int]  # each value's buffer, as an index into `shapes`

    @property
    def bytes(self) -> int:
        return ITEM_BYTES["float32"] * sum(rows * width for rows, width in self.shapes)


def plan_buffers(program: Program, budget: StepBudget) -> BufferPlan:
    """Sizes the buffers for the largest step. An op's output never shares a buffer with one of its inputs."""
    last_use = {value: position for position, op in enumerate(program.ops) for value in values_of(op)}
    max_rows = {"tokens": budget.max_step_tokens, "logits": budget.max_logit_rows}
    shapes: list[tuple[int, int]] = []
    index: dict[Value, int] = {}
    free_by_shape: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for position, op in enumerate(program.ops):
        values = dict.fromkeys(values_of(op))
        for value in values:
            if value in index:
                continue
            shape = max_rows[value.rows], value.width
            if free_by_shape[shape]:
                index[value] = free_by_shape[shape].pop()
            else:
                index[value] = len(shapes)
                shapes.append(shape)
        for value in values:
            if last_use[value] == position:
                free_by_shape[shapes[index[value]]].append(index[value])
    return BufferPlan(tuple(shapes), index)
