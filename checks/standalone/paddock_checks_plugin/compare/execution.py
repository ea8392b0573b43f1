"""Runs one program in the namespace of a test file, and records what it did."""

from __future__ import annotations

import dis
import io
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from time import process_time  # imported by name, since tests may monkeypatch the `time` module
from types import TracebackType
from typing import Any

from . import feedback
from .accessors import describe, evaluate_lazy_value
from .protocol import (
    PARAMETERS_THAT_CAPTURE_OUTPUT,
    PROGRAM_FUNCTION,
    RESULT,
    RESULT_FUNCTION,
    Outcome,
    RaisedError,
    Task,
)
from .value_source import MAX_SOURCE_LENGTH, SourceWriter

_FILE_NAME = "<program>"
_RESULT_DEPTH = 3
_VARIABLE_DEPTH = 1
_RAISE_OPCODE = dis.opmap["RAISE_VARARGS"]


class Execution:
    def __init__(self, task: Task, writer: SourceWriter, is_project_source: Callable[[str], bool]) -> None:
        self._task = task
        self._writer = writer
        self._is_project_source = is_project_source
        self._outcome = Outcome()
        self._accessors = [RESULT]

    def run(self, namespace: dict[str, Any], instance: object, fixtures: dict[str, Any]) -> Outcome:
        """`instance` is the `self` of the host test, or None if the host is not a method."""
        outcome = self._outcome
        feedback.reset()
        random.seed(self._task.random_seed)
        started = process_time()
        namespace[RESULT_FUNCTION] = self._observe_last_expression
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the compiler warns about code such as `x is 1`
                exec(compile(self._task.code, _FILE_NAME, "exec"), namespace)
            positional = [] if instance is None else [instance]
            namespace[PROGRAM_FUNCTION](*positional, **{name: fixtures[name] for name in self._task.names})
        except BaseException as error:  # SystemExit and pytest's own outcomes are results too
            outcome.error = self._describe_error(error)
        outcome.seconds = process_time() - started
        outcome.features = list(feedback.features)
        outcome.comparisons = list(feedback.comparisons)
        outcome.observed_values = feedback.observed_values()
        return outcome

    def _observe_last_expression(self, evaluate: Callable[[], object], variables: dict[str, object]) -> None:
        outcome = self._outcome
        with self._recording_output_and_warnings():
            result = evaluate()
            outcome.classes.update(_class_names(RESULT, result))
            result = evaluate_lazy_value(result, self._accessors)
        outcome.evaluation = self._accessors[-1]
        outcome.result_type = type(result).__name__
        describe(result, outcome.evaluation, _RESULT_DEPTH, outcome.results)
        for name, value in variables.items():
            if name != "self" and name not in self._task.names:
                outcome.classes.update(_class_names(name, value))
                describe(value, name, _VARIABLE_DEPTH, outcome.variables)

    @contextmanager
    def _recording_output_and_warnings(self) -> Iterator[None]:
        """The project's own warning filters stay in force, so a warning that is an error in its tests is one here."""
        buffers = {"out": io.BytesIO(), "err": io.BytesIO()}
        streams = {name: io.TextIOWrapper(buffer, "utf-8", write_through=True) for name, buffer in buffers.items()}
        with ExitStack() as stack:
            if set(self._task.names).isdisjoint(PARAMETERS_THAT_CAPTURE_OUTPUT):
                stack.enter_context(redirect_stdout(streams["out"]))
                stack.enter_context(redirect_stderr(streams["err"]))
            caught = stack.enter_context(warnings.catch_warnings(record=True))
            warnings.simplefilter("always", append=True)
            yield
        for name, buffer in buffers.items():
            if not buffer.closed and buffer.tell() <= MAX_SOURCE_LENGTH:
                self._outcome.output[name] = repr(buffer.getvalue().decode(errors="replace"))
        # The garbage collector gives a ResourceWarning at any time, for an object of any program.
        categories = {warning.category for warning in caught} - {ResourceWarning}
        self._outcome.warnings = sorted(map(self._writer.class_source, categories))

    def _describe_error(self, error: BaseException) -> RaisedError:
        tracebacks = list(_outermost_first(error.__traceback__))
        program_lines = [entry.tb_lineno for entry in tracebacks if entry.tb_frame.f_code.co_filename == _FILE_NAME]
        try:
            message = str(error)[:MAX_SOURCE_LENGTH]
        except Exception:  # the project's `__str__` may reject the unusual input too
            message = ""
        return RaisedError(
            type_name=type(error).__name__,
            type_source=self._writer.class_source(type(error)),
            message=message,
            is_deliberate=not isinstance(error, AssertionError) and self._is_raise_statement(tracebacks[-1]),
            came_from_project=any(self._is_project_source(entry.tb_frame.f_code.co_filename) for entry in tracebacks),
            line=program_lines[0] if program_lines else 0,
            accessor=self._accessors[-1],
        )

    def _is_raise_statement(self, entry: TracebackType) -> bool:
        code = entry.tb_frame.f_code
        return code.co_code[entry.tb_lasti] == _RAISE_OPCODE and self._is_project_source(code.co_filename)


def _outermost_first(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry:
        yield entry
        entry = entry.tb_next


def _class_names(expression: str, value: Any) -> dict[str, list[str]]:
    if type(value) in (list, tuple) and value:
        expression, value = f"{expression}[0]", value[0]
    return {expression: [cls.__name__ for cls in type(value).__mro__[:-1]]}
