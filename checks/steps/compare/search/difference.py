"""Decides whether two outcomes of a program differ in a way that matters, and how good an example that is."""

import ast
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from checks.standalone.paddock_checks_plugin.compare.protocol import RESULT, Outcome, RaisedError
from checks.steps.compare.program import Program
from checks.steps.compare.search.versions import Trial
from checks.steps.compare.source_text import literal_value
from checks.steps.proof.evidence import is_absence

Kind = Literal["result", "variable", "output", "warning", "exception", "crash"]
"""What differs. With `exception` the head raises on purpose, and with `crash` it raises by accident."""

_MAX_READABLE_LITERAL = 300
_ROUNDING_TOLERANCE = 1e-9
_TYPE_ERRORS = ("TypeError", "AttributeError")
# Whether one of these is raised depends on the machine and on the search's own limits.
_RESOURCE_ERRORS = ("MemoryError", "KeyboardInterrupt", "Skipped", "PermissionError")


@dataclass(frozen=True)
class Difference:
    program: Program
    base: Outcome
    head: Outcome
    kind: Kind
    key: str
    """The accessor, the variable or the stream that differs. For an exception, the accessor that raises it."""

    def literal(self, outcome: Outcome) -> str | None:
        """Return the value at `key` in one of the two outcomes, if that outcome has one."""
        if self.kind == "warning":
            return ", ".join(outcome.warnings)
        values = {"variable": outcome.variables, "output": outcome.output}.get(self.kind, outcome.results)
        return values.get(self.key)

    def shown(self, outcome: Outcome) -> str:
        """Return what one version did, in a form that is equal for equal behaviour."""
        if outcome.error:
            message = outcome.error.message
            return f"raises {outcome.error.type_name}" + (f": {message}" if message else "")
        if self.kind == "warning":
            return f"warns {self.literal(outcome)}" if outcome.warnings else "gives no warning"
        literal = self.literal(outcome)
        if literal is not None:
            return f"prints {literal}" if self.kind == "output" else literal
        # This version's result has no such part, so the whole result is shown.
        whole = outcome.results.get(outcome.evaluation)
        own_repr = outcome.results.get(f"repr({outcome.evaluation})")
        return whole or (str(literal_value(own_repr)) if own_repr else f"<{outcome.result_type} object>")

    @property
    def is_private(self) -> bool:
        """Whether the program uses a private name that its host does not."""
        for node in ast.walk(self.program.tree or ast.Pass()):
            name = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
            is_dunder = name.startswith("__") and name.endswith("__")
            if name.startswith("_") and name != "_" and not is_dunder and name not in self.program.host.words:
                return True
        return False

    @property
    def is_slight(self) -> bool:
        """Whether the versions differ only in a message, a `repr`, or the rounding of floats."""
        if self.base.error and self.head.error:
            return self.base.error.is_deliberate and self.base.error.type_name == self.head.error.type_name
        return self.is_rounding or (self.key.startswith("repr(") and not self.base.error)

    @property
    def is_rounding(self) -> bool:
        base, head = self.literal(self.base), self.literal(self.head)
        if self.kind not in ("result", "variable") or base is None or head is None:
            return False
        return _differs_only_in_rounding(literal_value(base), literal_value(head))

    @property
    def is_about_wrong_type(self) -> bool:
        """Whether the base only crashes because a guessed argument has a type that it never took."""
        return self._base_crashes_on_type and not self.program.keeps_types

    @property
    def _base_crashes_on_type(self) -> bool:
        error = self.base.error
        return error is not None and not error.is_deliberate and error.type_name in _TYPE_ERRORS

    @property
    def is_ordinary(self) -> bool:
        """Whether an ordinary caller could meet this difference, and could have relied on the base."""
        return self.program.keeps_types and not (self.is_private or self._base_crashes_on_type)

    @property
    def weakness(self) -> tuple[bool, ...]:
        """The ways in which this is a poor example, with the worst first. A good example has none of them."""
        is_long = len(self.shown(self.head)) > _MAX_READABLE_LITERAL
        is_exotic = not self.program.keeps_types or (
            "'nan'" in self.program.source and "'nan'" not in self.program.seed
        )
        may_be_misuse = self._base_crashes_on_type
        return self.is_private, self.is_about_wrong_type, self.is_slight, is_exotic, may_be_misuse, is_long

    @property
    def fingerprint(self) -> tuple[str, ...]:
        """What must stay the same when the program runs again."""
        return self.kind, self.key, self.shown(self.base), self.shown(self.head)


def find_difference(trial: Trial, new_names: Collection[str]) -> Difference | None:
    """`new_names` are the names that only one version defines. That the other lacks them is no difference."""
    program, base, head = trial.program, trial.base, trial.head
    if base is None or head is None or base.has_side_effect or head.has_side_effect:
        return None
    errors = [outcome.error for outcome in (base, head) if outcome.error]
    if not all(program.is_last_line(error.line) and _is_behaviour(error, new_names) for error in errors):
        return None
    if head.error:
        if base.error and not _errors_differ(base.error, head.error):
            return None
        # If the head raises at once and the base is lazy, the example still has to make the base do its work.
        accessors = [head.error.accessor, base.error.accessor if base.error else base.evaluation]
        kind: Kind = "exception" if head.error.is_deliberate else "crash"
        return Difference(program, base, head, kind, max(accessors, key=len))

    differences = [Difference(program, base, head, kind, key) for kind, key in _differing_parts(base, head)]
    return min(differences, key=lambda difference: difference.weakness, default=None)


def line_of_earlier_error(trial: Trial) -> int | None:
    """Return the line before the last at which the versions first part ways because one of them raises."""
    if trial.base is None or trial.head is None or trial.base.has_side_effect or trial.head.has_side_effect:
        return None
    base, head = trial.base.error, trial.head.error
    if base and head and base.line == head.line and not _errors_differ(base, head):
        return None
    line = min((error.line for error in (base, head) if error), default=None)
    return None if line is None or trial.program.is_last_line(line) else line


def _is_behaviour(error: RaisedError, new_names: Collection[str]) -> bool:
    """Inside the project a missing name is a real bug, unless it is a new keyword that the program passed on."""
    if error.type_name in _RESOURCE_ERRORS:
        return False
    if error.came_from_project:
        return not any(f"unexpected keyword argument '{name}'" in error.message for name in new_names)
    return not is_absence(f"{error.type_name}: {error.message}", new_names)


def _errors_differ(base: RaisedError, head: RaisedError) -> bool:
    """Nobody relies on how a call crashes, so two crashes never differ."""
    if not base.is_deliberate and not head.is_deliberate:
        return False
    if base.type_name != head.type_name:
        return True
    return head.is_deliberate and base.message != head.message and bool(head.message)


def _differing_parts(base: Outcome, head: Outcome) -> Iterator[tuple[Kind, str]]:
    if base.error or base.result_type != head.result_type:
        # The test may then assert anything about the head's result. If the base raises, even nothing will do.
        keys = [key for key, literal in head.results.items() if base.results.get(key) != literal]
        for key in keys[:1] or [RESULT] * bool(base.error):
            yield "result", key
        return
    groups: list[tuple[Kind, dict[str, str], dict[str, str]]] = [
        ("result", base.results, head.results),
        ("output", base.output, head.output),
        ("variable", base.variables, head.variables),
    ]
    for kind, base_values, head_values in groups:
        for key, literal in head_values.items():
            if base_values.get(key, literal) != literal:
                yield kind, key
    if base.warnings != head.warnings:
        yield "warning", RESULT


def _differs_only_in_rounding(base: object, head: object) -> bool:
    def is_close(first: object, second: object) -> bool:
        if isinstance(first, float) and isinstance(second, float):
            return math.isclose(first, second, rel_tol=_ROUNDING_TOLERANCE)
        if isinstance(first, list | tuple) and isinstance(second, type(first)):
            return len(first) == len(second) and all(map(is_close, first, second))
        return first == second

    return base != head and is_close(base, head)
