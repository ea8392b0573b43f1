"""The one error for input that the engine refuses, the checks that raise it, and the error for a lost rank."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class EngineError(ValueError):
    """Bad input: the message says what was found and what would work."""


class BackendFailure(RuntimeError):
    """A rank has failed or died. All ranks have been ended, and the engine cannot go on."""


def missing_extra(error: ModuleNotFoundError) -> str:
    return (
        f"the engine needs {error.name}, which comes with Paddock's `engine` extra: "
        "in a clone of Paddock, run `pip install '.[engine]'`, or for a GPU with PyTorch `pip install '.[gpu-torch]'`"
    )


def check_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        span = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise EngineError(f"{name} is {value!r:.80}; expected an integer {span}")
    return int(value)


def check_number(
    name: str, value: object, minimum: float, maximum: float = math.inf, *, exclusive_minimum: bool = False
) -> float:
    """A finite number in [minimum, maximum], or in (minimum, maximum] with `exclusive_minimum`."""
    try:
        number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    except OverflowError:  # an integer, which has no limit in Python or in JSON
        number = math.inf
    if not (math.isfinite(number) and minimum <= number <= maximum) or (exclusive_minimum and number == minimum):
        span = f"above {minimum:g}" if exclusive_minimum else f"of at least {minimum:g}"
        limit = "" if maximum == math.inf else f" and at most {maximum:g}"
        raise EngineError(f"{name} is {value!r:.80}; expected a number {span}{limit}")
    return number


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise EngineError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
