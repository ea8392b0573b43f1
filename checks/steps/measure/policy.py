"""The policy's `[measurements.NAME]` tables."""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from checks.core.policy import HardwareRequest, ShellCommand
from checks.core.policy_types import Name, PolicyKeys, PolicyTable, RelativeGlob, Seconds

Direction = Literal["higher", "lower"]


def _validate_tolerance(value: object) -> str:
    """Return the tolerance as text, so that one type holds both `0.03` and `5%`."""
    text = "".join(str(value).split())
    try:
        amount = float(text.removesuffix("%"))
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise ValueError('it must be a number such as 0.03, or a percentage such as "5%", and not negative')
    return text


Tolerance = Annotated[str, BeforeValidator(_validate_tolerance)]


@dataclass(frozen=True)
class Limit:
    """How far one number may move."""

    tolerance: str
    better: Direction | None

    def allowed_move(self, base: float) -> float:
        amount = float(self.tolerance.removesuffix("%"))
        return abs(base) * amount / 100 if self.tolerance.endswith("%") else amount


class KeyPolicy(PolicyTable):
    tolerance: Tolerance | None = None
    better: Direction | Literal["neither"] | None = None


class MeasurementPolicy(ShellCommand):
    tolerance: Tolerance = "0"
    better: Direction | None = None
    keys: dict[str, KeyPolicy] = Field(default={})
    """Other limits for the keys that match a pattern, such as `*_seconds`. The first match counts."""
    file: RelativeGlob | None = None
    """The JSON file to which the command writes its numbers, if it does not print them."""
    seconds: Seconds = 600
    """No further round starts after this time."""
    hardware: HardwareRequest = None

    def limit_for(self, key: str) -> Limit:
        """The items of a list, such as `logprobs[3]`, have the limit of the list."""
        for pattern, own in self.keys.items():
            if fnmatchcase(key, pattern) or fnmatchcase(key.rpartition("[")[0], pattern):
                better = own.better or self.better
                return Limit(own.tolerance or self.tolerance, None if better == "neither" else better)
        return Limit(self.tolerance, self.better)


class MeasureKeys(PolicyKeys):
    measurements: dict[Name, MeasurementPolicy] = Field(default={})
