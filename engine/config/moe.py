"""Describes the routed experts of a mixture-of-experts (MoE) layer, and how a token chooses among them."""

from dataclasses import dataclass
from typing import Literal

from engine.config.errors import EngineError

MAX_EXPERTS = 4096


@dataclass(frozen=True)
class MoEConfig:
    """A token is routed to the `active` experts with the highest score plus correction bias, weighted by score alone.

    With grouped routing, the experts form `groups` equal groups. A group is ranked by the sum of its two best experts,
    and the token chooses only within the best `active_groups` groups.
    """

    experts: int  # the number of routed experts
    active: int  # the number of experts for each token (top-k); num_experts_per_tok in most configs
    size: int  # the intermediate size of one expert
    scoring: Literal["softmax", "sigmoid"]
    # The chosen experts' weights are divided by max(their sum, norm_floor). With None they are not normalised.
    norm_floor: float | None = 1e-20
    scale: float = 1.0  # multiplies the weights after they are normalised
    groups: int = 1  # n_group in DeepSeek's config
    active_groups: int = 1  # topk_group in DeepSeek's config

    def __post_init__(self) -> None:
        if self.experts > MAX_EXPERTS:
            raise EngineError(f"a layer has {self.experts} experts; expected at most {MAX_EXPERTS}")

        valid_group_counts = [1] + [count for count in range(2, self.experts // 2 + 1) if self.experts % count == 0]
        if self.groups not in valid_group_counts:
            raise EngineError(
                f"{self.experts} experts cannot form {self.groups} equal groups of two or more; "
                f"n_group could be {', '.join(map(str, valid_group_counts))}"
            )
        if self.active_groups > self.groups:
            raise EngineError(f"topk_group is {self.active_groups}; expected 1 to n_group, which is {self.groups}")

        num_candidates = self.experts // self.groups * self.active_groups
        if self.active > num_candidates:
            raise EngineError(
                f"each token is to be routed to {self.active} experts, but can choose from {num_candidates}; "
                f"use 1 to {num_candidates} experts per token"
            )
