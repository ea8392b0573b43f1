"""Runs the same programs on the base and on the head at the same time, each in a scratch copy of its own."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from checks.core.hashing import short_hash
from checks.core.test_id import TestId
from checks.runner.invocation import PytestInvocation, TestFilter
from checks.runner.variants import FileContents, VariantRunner
from checks.standalone.paddock_checks_plugin.compare.protocol import Outcome, RaisedError, Task
from checks.steps.compare.program import Program
from checks.steps.compare.search.client import ProgramClient
from checks.steps.compare.secrets import environment_without_secrets

DEFAULT_SECONDS = 1.0
"""The processor time after which a program counts as hung, if nothing is known about it."""


@dataclass(frozen=True)
class Version:
    runner: VariantRunner
    edits: FileContents
    """What turns the working tree into this version, including the instrumentation."""


@dataclass(frozen=True)
class Trial:
    """A program with its outcome on each version. An outcome is None if the program hung or could not be set up."""

    program: Program
    base: Outcome | None
    head: Outcome | None


class VersionPair:
    """One server for each version. The scratch copies must already hold their versions."""

    def __init__(
        self,
        versions: tuple[Version, Version],
        invocation: PytestInvocation,
        hosts: Sequence[TestId],
        imports: dict[str, str],
        environment: Mapping[str, str],
    ) -> None:
        """`versions` are the base and the head. `environment` sets what makes this pair differ from another."""
        self.deadline = 0.0
        """The time, on the monotonic clock, after which every method raises `TimeIsUp`."""
        # Each pair has its own placeholder, so a result that holds a secret does not repeat.
        placeholders = environment_without_secrets("hidden-" + short_hash(environment))
        invocation = replace(invocation, env={**placeholders, **invocation.env, **environment})
        with ExitStack() as stack:
            self._clients = []
            for version in versions:
                in_copy = version.runner.invocation_in_copy(invocation, version.edits, TestFilter.of(hosts))
                client = ProgramClient(in_copy, version.runner.scratch.servers_folder, imports)
                stack.callback(client.close)
                self._clients.append(client)
            self._cleanup = stack.pop_all()

    def ask_head(self, tasks: Sequence[Task]) -> list[Any]:
        head = self._clients[1]
        head.send(tasks, self.deadline)
        return head.receive(self.deadline)

    def run(
        self,
        programs: Sequence[Program],
        seconds: Sequence[float] = (),
        random_seeds: Sequence[int] = (),
        clock_shift: float = 0,
    ) -> list[Trial]:
        """Run the programs, each with its own time limit and its own seed for `random` if those are given."""
        tasks = []
        for index, program in enumerate(programs):
            limit = seconds[index] if seconds else DEFAULT_SECONDS
            random_seed = random_seeds[index] if random_seeds else 0
            tasks.append(Task("run", program.host.test, program.code(), program.fixtures, limit, random_seed))
        base_results, head_results = self._ask_both(tasks, clock_shift)
        outcomes = zip(programs, map(_read_outcome, base_results), map(_read_outcome, head_results), strict=True)
        return [Trial(*fields) for fields in outcomes]

    def restart(self) -> None:
        """Discard whatever earlier programs have done to the memory of the servers' children."""
        self._ask_both([Task("restart")])

    def head_log(self) -> str:
        return self._clients[1].log.read_text(errors="replace")

    def close(self) -> None:
        self._cleanup.close()

    def _ask_both(self, tasks: Sequence[Task], clock_shift: float = 0) -> list[list[Any]]:
        for client in self._clients:
            client.send(tasks, self.deadline, clock_shift)
        return [client.receive(self.deadline) for client in self._clients]


def _read_outcome(fields: dict[str, Any] | None) -> Outcome | None:
    if fields is None:
        return None
    return Outcome(**{**fields, "error": fields["error"] and RaisedError(**fields["error"])})
