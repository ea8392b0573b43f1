"""What the `compare` step and its pytest processes send each other. Both sides import this module.

`checks` sends a `Request` as one line of JSON, and gets one line back for each of its tasks. If the process that runs
the tasks dies, the next line is `CHILD_ENDED`, and the rest of that request is dropped.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

CHILD_ENDED = b"ended\n"
PROGRAM_FUNCTION = "program"
"""The name of the function that a `run` task's code defines."""
RESULT_FUNCTION = "_paddock_result"
"""That function passes its last expression, as a lambda, and its local variables to a function of this name."""
RESULT = "{}"
"""This stands for the program's last expression in an *accessor*, such as `len({})` or `{}.exit_code`."""
PARAMETERS_THAT_CAPTURE_OUTPUT = ("capsys", "capfd", "capsysbinary", "capfdbinary")


@dataclass(frozen=True)
class Task:
    kind: Literal["describe", "spell", "record", "run", "restart"]
    """What to do, and what the reply is.

    - `describe`: the fixtures and parameters of each collected test function, as a `HostDescription` by its ID.
    - `spell`: for each `module:name` in `names`, the expression by which the host's file would refer to it.
    - `record`: run the host itself, and list the calls that it makes to the project, as source code.
    - `run`: run `code` in place of the host's body, and reply with an `Outcome`.
    - `restart`: end the process, so that the next request starts from the state after collection.
    """
    host: str = ""
    """The ID of the test function whose file, class and fixtures the task uses."""
    code: str = ""
    names: list[str] = field(default_factory=list)
    """For `run`, the function's parameters that pytest provides. For `record`, the names of the changed functions."""
    seconds: float = 1
    """The processor time after which the task is killed."""
    random_seed: int = 0


@dataclass(frozen=True)
class Request:
    tasks: list[Task]
    imports: dict[str, str]
    """The import statement for each name that programs may use although the host's file does not define it."""
    clock_shift: float = 0
    """The seconds to add to the time of day, from now until the process ends."""


@dataclass(frozen=True)
class HostDescription:
    fixtures: list[str]
    cases: list[dict[str, str]]
    """For some of the test's parametrized cases, the source code of each value that can be written as such."""
    is_unittest: bool
    inherited_parameters: list[str] = field(default_factory=list)
    """Those that a class or the module parametrizes for all its tests, so that a new test there must take them too."""


@dataclass(frozen=True)
class RaisedError:
    type_name: str
    type_source: str
    """An expression for the class, or for its nearest base class that a test could import."""
    message: str
    is_deliberate: bool
    """True if a `raise` statement of the project raised it, and False for a crash such as an `IndexError`."""
    came_from_project: bool
    """False if the program failed before it entered the project's code, as when it names something that is missing."""
    line: int
    """The line of the task's code that was running."""
    accessor: str
    """What was applied to the last expression, such as the `list({})` that makes a generator run."""


@dataclass
class Outcome:
    """What a program did. Every value is the source code of a literal."""

    error: RaisedError | None = None
    evaluation: str = RESULT
    """The accessor that made the last expression do its work, such as `list({})` for a generator."""
    result_type: str = ""
    results: dict[str, str] = field(default_factory=dict)
    """The values of accessors on the last expression, starting with those that make the clearest assertion."""
    variables: dict[str, str] = field(default_factory=dict)
    """The values of expressions on the local variables afterwards, such as `items` or `cart.total`."""
    output: dict[str, str] = field(default_factory=dict)
    """What the last expression printed, under the keys `out` and `err`."""
    warnings: list[str] = field(default_factory=list)
    """An expression for the category of each warning that the last expression gave."""
    classes: dict[str, list[str]] = field(default_factory=dict)
    """The names of the class and the base classes of each local variable and of `RESULT`, or of its first item."""
    features: list[int] = field(default_factory=list)
    """What the instrumented code observed. feedback.py describes these numbers."""
    comparisons: list[tuple[str, str]] = field(default_factory=list)
    """The operands of the comparisons that the instrumented code made."""
    observed_values: list[str] = field(default_factory=list)
    """Some of the strings and numbers that the instrumented code worked with, as `str` gives them."""
    seconds: float = 0
    has_side_effect: bool = False
    """True if side_effects.py stopped the program. The other fields are then empty."""
