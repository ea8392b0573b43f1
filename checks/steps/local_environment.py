"""The means of running the project's code on this machine. The bot never creates them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from checks.context import RunContext
from checks.core.temporary import remove_leftovers
from checks.git.command_copy import CommandCopy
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
    command_copy: CommandCopy
    """The copy of the working tree in which the policy's commands run."""
    deferred_work: deque[Callable[[], None]] = field(default_factory=deque)
    """Work that cannot disturb the tests. It waits until pytest has started, so that both run at the same time."""

    def do_deferred_work(self) -> None:
        while self.deferred_work:
            self.deferred_work.popleft()()


@contextmanager
def open_local_environment(context: RunContext) -> Iterator[LocalEnvironment]:
    """Yield the environment that the steps share, and afterwards stop its processes and delete its temporary files."""
    remove_leftovers()
    interpreter = Interpreter.find(context.project, context.options.python)
    with (
        closing(VariantRunner(context)) as variants,
        closing(Inspector(interpreter)) as inspector,
        closing(CommandCopy(context.repository, context.project.files, context.change)) as command_copy,
    ):
        yield LocalEnvironment(interpreter, inspector, variants, command_copy)
