"""The means of running the project's code on this machine. The bot never creates them."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from checks.context import RunContext
from checks.core.temporary import remove_leftovers
from checks.python.inspector import Inspector
from checks.python.interpreter import Interpreter
from checks.runner.variants import VariantRunner


@dataclass(frozen=True)
class LocalEnvironment:
    interpreter: Interpreter
    """The project's Python."""
    inspector: Inspector
    """Answers questions that only the project's Python and its coverage.py can answer."""
    variants: VariantRunner
    """Runs tests on another version of the source, in a sandboxed copy of the working tree."""


@contextmanager
def open_local_environment(context: RunContext) -> Iterator[LocalEnvironment]:
    """Yield the environment that the steps share, and afterwards stop its processes and delete its temporary files."""
    remove_leftovers()
    interpreter = Interpreter.find(context.project, context.options.python)
    with closing(VariantRunner(context)) as variants, closing(Inspector(interpreter)) as inspector:
        yield LocalEnvironment(interpreter, inspector, variants)
