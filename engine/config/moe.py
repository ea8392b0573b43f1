"""MoEConfig: a layer's routed experts, and how a token chooses among them."""

from dataclasses import dataclass
from typing import Literal

from engine.config.errors import EngineError

MAX_EXPERTS = 4096


@dataclass(frozen=True)
class MoEConfig:
    """A token takes the `active` experts whose score plus correction bias is highest, and weighs them by score.

    With several groups, it looks only in the `active_groups` whose two best experts add up highest.
    """

    experts: int
    active: int
    size: int  # MLP columns of one expert
    scoring: Literal["softmax", "sigmoid"]
    norm_floor: float | None = 1e-20  # weights are divided by their sum, or this if it is more; None leaves them
    scale: float = 1.0  # multiplies the weights last
    groups: int = 1
    active_groups: int = 1

    def __post_init__(self) -> None:
        if self.experts > MAX_EXPERTS:
            raise EngineError(f"a layer has {self.experts} experts; expected at most {MAX_EXPERTS}")
        possible = [1] + [count for count in range(2, self.experts // 2 + 1) if self.experts % count == 0]
        if self.groups not in possible:
            raise EngineError(
                f"{self.experts} experts cannot form {self.groups} equal groups of two or more; "
                f"n_group could be {', '.join(map(str, possible))}"
            )
        if self.active_groups > self.groups:
            raise EngineError(f"topk_group is {self.active_groups}; expected 1 to n_group, which is {self.groups}")
        if self.active > (reach := self.experts // self.groups * self.active_groups):
            raise EngineError(
                f"a token would take {self.active} experts, but can choose from {reach}; use 1 to {reach}"
            )
