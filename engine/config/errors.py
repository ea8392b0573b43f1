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


def check_integer(name: str, value: object, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise EngineError(f"{name} is {value!r:.80}; expected an integer {span}")
    return int(value)


def check_number(name: str, value: object, least: float, most: float = math.inf, *, above: bool = False) -> float:
    """A finite number in [least, most], or in (least, most] with `above`."""
    try:
        number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    except OverflowError:  # an integer, which has no limit in Python or in JSON
        number = math.inf
    if not (math.isfinite(number) and least <= number <= most) or (above and number == least):
        span = f"above {least:g}" if above else f"of at least {least:g}"
        limit = "" if most == math.inf else f" and at most {most:g}"
        raise EngineError(f"{name} is {value!r:.80}; expected a number {span}{limit}")
    return number


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise EngineError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
