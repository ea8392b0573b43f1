"""The engine's error types, and the checks of single values that raise `EngineError`."""

import math
from collections.abc import Collection
from contextlib import suppress
from numbers import Integral, Real


class EngineError(ValueError):
    """The engine refuses some input. The message says what was found and what would work."""


class BackendFailure(RuntimeError):
    """A rank has failed or died. All ranks have been ended, and the engine cannot go on."""


def missing_extra(error: ModuleNotFoundError) -> str:
    """Returns the message for a dependency that is missing because Paddock was installed without an extra."""
    extra = "engine" if error.name == "paddle" else "engine-base"  # Paddle is 700 MB, and the cpu backend does without
    return (
        f"the engine needs {error.name}, which comes with Paddock's `{extra}` extra: "
        f"in a clone of Paddock, run `pip install '.[{extra}]'`, or for a GPU with PyTorch `pip install '.[gpu-torch]'`"
    )


def check_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    """Returns `value` as an int if it is an integer within the limits. A bool does not count as an integer."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        expected = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise EngineError(f"{name} is {value!r:.80}; expected an integer {expected}")
    return int(value)


def check_number(
    name: str, value: object, minimum: float, maximum: float = math.inf, *, exclusive_minimum: bool = False
) -> float:
    """Returns `value` as a float if it is a finite number within the limits. A bool does not count as a number."""
    number = math.nan
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):  # an integer has no size limit, in Python or in JSON
            number = float(value)

    meets_minimum = number > minimum if exclusive_minimum else number >= minimum
    if math.isfinite(number) and meets_minimum and number <= maximum:
        return number

    expected = f"above {minimum:g}" if exclusive_minimum else f"of at least {minimum:g}"
    if maximum != math.inf:
        expected += f" and at most {maximum:g}"
    raise EngineError(f"{name} is {value!r:.80}; expected a number {expected}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise EngineError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
