"""Tells the working tree from one other version: it searches for differences, and verifies a test for each."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from checks.context import RunContext
from checks.core.messages import Message
from checks.core.report import BehaviourDifference
from checks.python.syntax import parse_module
from checks.python.units import words_in
from checks.report.view import printable
from checks.runner.invocation import PytestInvocation
from checks.runner.variants import FileContents, SuiteRun, VariantRunner
from checks.steps.compare.changed_code import ChangedCode, read_changed_code
from checks.steps.compare.host_choice import choose_hosts
from checks.steps.compare.inputs.standard_values import STANDARD_IMPORTS
from checks.steps.compare.results import MAX_DIFFERENCES
from checks.steps.compare.search.client import ServerFailed, TimeIsUp
from checks.steps.compare.search.difference import Difference
from checks.steps.compare.search.loop import Search, SearchGoal
from checks.steps.compare.search.session import SearchSetup, open_search
from checks.steps.compare.secrets import reveals_secret
from checks.steps.compare.writing.insertion import files_with_tests
from checks.steps.compare.writing.naming import name_test
from checks.steps.compare.writing.new_tests import NewTest, write_test
from checks.steps.compare.writing.verification import TestVerifier

_SECONDS_FOR_PROPOSALS = 5
_MAX_SHOWN_CHARACTERS = 1000


@dataclass
class Comparison:
    """What telling the head from one other version has found."""

    differences: list[BehaviourDifference] = field(default_factory=list)
    tests: list[NewTest] = field(default_factory=list)
    """Each passes on the head and fails on the other version."""
    inputs_compared: int = 0
    obstacle: Message | None = None
    """Why no input could be compared, if none was."""


@dataclass
class Comparer:
    """Makes all the comparisons of one run, in the same three scratch copies."""

    context: RunContext
    runs: Sequence[SuiteRun]
    default_invocation: PytestInvocation
    base_runner: VariantRunner
    head_runner: VariantRunner
    verification_runner: VariantRunner
    imports: dict[str, str] = field(default_factory=lambda: dict(STANDARD_IMPORTS))
    _verifiers: dict[NewTest, TestVerifier] = field(default_factory=dict)

    def compare(
        self,
        base_edits: FileContents,
        only_ordinary: bool,
        deadline: float,
        propose_examples: Callable[[], list[str]] = list,
    ) -> Comparison:
        """`propose_examples` is called for more seeds if the time runs out without a result."""
        code = read_changed_code(self.context.project, base_edits)
        choice = choose_hosts(self.context, code, self.runs, self.default_invocation)
        goal = SearchGoal(only_ordinary, code.names_of_one_version)
        setup = SearchSetup(self.context, code, choice, goal, self.base_runner, self.head_runner, self.imports)
        verifier = TestVerifier(self.verification_runner, choice.invocation, self.runs)
        comparison = Comparison()
        try:
            with open_search(setup, deadline) as search:
                self._search(comparison, search, deadline, code, verifier)
                if not comparison.differences and (examples := propose_examples()):
                    search.add_seeds(search.inputs.seeds_from_examples(examples))
                    self._search(comparison, search, time.monotonic() + _SECONDS_FOR_PROPOSALS, code, verifier)
        except TimeIsUp:
            comparison.obstacle = Message("obstacle.slow-start")
        except ServerFailed:
            comparison.obstacle = Message("obstacle.no-server")
        if comparison.inputs_compared:  # a server that fails later has only ended the search early
            comparison.obstacle = None
        elif comparison.obstacle is None:
            comparison.obstacle = Message("obstacle.unreached")
        return comparison

    def is_caught(self, edits: FileContents, tests: Sequence[NewTest]) -> bool:
        """Return whether one of these tests, which this object has written, fails with the edits."""
        files = files_with_tests(self.context.project, tests, self.imports)
        return any(self._verifiers[test].fails(test, files, edits) for test in tests)

    def _search(
        self, comparison: Comparison, search: Search, deadline: float, code: ChangedCode, verifier: TestVerifier
    ) -> None:
        """Run the search, and run it on if none of the tests for what it has found is verified."""
        while True:
            try:
                search.run(deadline)
            finally:
                comparison.inputs_compared = search.inputs_compared
                differences = search.take_differences()
                for difference in differences:
                    is_poorer = comparison.tests and any(difference.weakness) and difference.kind != "crash"
                    if len(comparison.differences) < MAX_DIFFERENCES and not is_poorer:
                        self._add_if_verified(comparison, difference, search, code, verifier)
            if not differences or comparison.differences:
                return

    def _add_if_verified(
        self, comparison: Comparison, difference: Difference, search: Search, code: ChangedCode, verifier: TestVerifier
    ) -> None:
        """A crash is verified by a test of the old behaviour. That test is not offered, since it fails on the head."""
        project = self.context.project
        is_crash = difference.kind == "crash"
        expected = difference.base if is_crash else difference.head
        path, line, function = _location(difference, search, code)
        test_source = project.source(difference.program.host.test.path)
        test_file = parse_module(test_source)
        assert test_file is not None
        taken_names = words_in(test_source) | {test.name for test in self._verifiers}
        name = name_test(difference, expected, function, search.inputs.signatures.arguments_of, taken_names)
        test = write_test(difference, expected, name, test_file)
        shown = [_shown_call(difference), difference.shown(difference.base), difference.shown(difference.head)]
        if reveals_secret("\n".join([*shown, test.source]), test_source):
            return
        call, base, head = map(printable, shown)
        passing, failing = (code.base_edits, {}) if is_crash else ({}, code.base_edits)
        if not verifier.tells_apart(test, files_with_tests(project, [test], self.imports), passing, failing):
            return
        comparison.differences.append(
            BehaviourDifference(
                path=path,
                line=line,
                call=call[-_MAX_SHOWN_CHARACTERS:],
                base=base[:_MAX_SHOWN_CHARACTERS],
                head=head[:_MAX_SHOWN_CHARACTERS],
                crash=is_crash,
                ordinary=difference.is_ordinary and not difference.is_rounding,
            )
        )
        if not is_crash:
            self._verifiers[test] = verifier
            comparison.tests.append(test)


def _shown_call(difference: Difference) -> str:
    program = difference.program
    if difference.kind == "variable":
        lines = [program.applied(difference.head.evaluation), difference.key]
    elif difference.kind in ("output", "warning"):
        lines = [program.applied(difference.head.evaluation)]
    else:
        lines = [program.applied(difference.key)]
    return program.with_last_lines(*lines)


def _location(difference: Difference, search: Search, code: ChangedCode) -> tuple[str, int | None, str]:
    """Return the path and the line in the head of the change that the program reached, and its function's name."""
    for site in search.changed_sites(difference.head):
        module = next(module for module in code.head if module.path == site.path)
        function = module.functions[site.function]
        lines = module.changed_lines.intersection(range(function.lineno, (function.end_lineno or 0) + 1))
        return (
            site.path,
            site.line if site.is_changed else min(lines or module.changed_lines or [site.line]),
            site.function,
        )
    for module in code.head:
        if module.changed_lines:
            return module.path, min(module.changed_lines), ""
    return next(iter(code.base_edits)), None, ""
