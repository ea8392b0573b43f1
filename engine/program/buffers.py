"""Gives each value a buffer, and reuses the buffer once the value has been read for the last time."""

from collections import defaultdict
from dataclasses import dataclass

from engine.config import StepBudget
from engine.program.ops import Program, Value, values_of


@dataclass(frozen=True)
class BufferPlan:
    shapes: tuple[tuple[int, int], ...]
    index: dict[Value, int]  # into shapes

    @property
    def bytes(self) -> int:
        return 4 * sum(rows * width for rows, width in self.shapes)


def plan_buffers(program: Program, budget: StepBudget) -> BufferPlan:
    """No op's output shares a buffer with its inputs."""
    last_use = {value: position for position, op in enumerate(program.ops) for value in values_of(op)}
    rows = {"tokens": budget.max_step_tokens, "logits": budget.max_logit_rows}
    shapes: list[tuple[int, int]] = []
    index: dict[Value, int] = {}
    free: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for position, op in enumerate(program.ops):
        values = dict.fromkeys(values_of(op))
        for value in [value for value in values if value not in index]:
            shape = rows[value.rows], value.width
            if not free[shape]:
                free[shape].append(len(shapes))
                shapes.append(shape)
            index[value] = free[shape].pop()
        for value in values:
            if last_use[value] == position:
                free[shapes[index[value]]].append(index[value])
    return BufferPlan(tuple(shapes), index)
