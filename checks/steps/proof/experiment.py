"""Runs tests on a copy of the tree in which the change's source files are back at their base versions."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import get_args

from checks.context import RunContext
from checks.core.report import Evidence, Outcome, Proof, Undoing
from checks.core.test_id import TestId
from checks.runner.invocation import TestFilter
from checks.runner.pytest_result import PytestResult, TestFailure
from checks.runner.tracer import Tracer
from checks.runner.variants import FileContents, SuiteRun, VariantRunner
from checks.steps.proof.review import evidence_of, is_fix
from checks.steps.proof.source_under_test import SourceUnderTest
from checks.steps.tests.results import TestResults

_MOST_CONFIRMED = 100

_MOST_SHOWN = 500

_MOST_FILES = 5


@dataclass
class _Inquiry:
    context: RunContext
    variants: VariantRunner
    edits: FileContents
    tracer: Tracer | None
    new_names: Collection[str]
    proof: list[Proof] = field(default_factory=list)
    indifferent: Counter[tuple[str, str]] = field(default_factory=Counter)  # tests that passed, by suite and file
    obstacle: str | None = None

    @property
    def noticed(self) -> bool:
        return any(each.evidence for each in self.proof)

    def compare(self, suite_run: SuiteRun, functions: Sequence[str], listed: Collection[str]) -> None:
        """A failure counts once the same test has passed on the head in that very copy, and then failed again.

        The `listed` test functions enter the report even if they pass either way.
        """
        if not functions:
            return
        wanted = set(functions)
        tests = [
            test
            for test in (*suite_run.result.outcomes, *(f.test for f in suite_run.result.failures))
            if TestId(test).function in wanted
        ]
        base = self.variants.run(
            suite_run, self.edits, TestFilter.of(functions), suite_run.experiment_timeout, self.tracer
        )
        if base.shadowed_imports:
            self._hindered("foreign", copy=base.shadowed_imports[0].copy)
            return
        head_of, base_of = _Results(suite_run.result), _Results(base)
        suspects = [test for test in tests if head_of(test) == "passed" and base_of(test) in ("failed", "error")]
        confirmed = self._confirmed(suite_run, suspects[:_MOST_CONFIRMED]) if suspects else set()
        if not suspects and not base.complete:
            self._hindered("stopped", error=base.usage_error)
        known = {*tests, *(failure.test for failure in suite_run.result.tolerated)}
        if strays := [each.test for each in base.failures if not each.is_collection_error and each.test not in known]:
            self._hindered("unmatched", test=strays[0])
        for test in tests:
            head, before = head_of(test), base_of(test)
            if head == before == "passed":
                self.indifferent[suite_run.invocation.name, TestId(test).path] += 1
            if head and before and (TestId(test).function in listed or test in confirmed or head != "passed"):
                failure = base_of.failure(test)
                evidence = self._evidence(failure) if test in confirmed else None
                message = failure.message if failure else None
                self.proof.append(Proof(test=test, base=before, head=head, evidence=evidence, message=message))

    def _evidence(self, failure: TestFailure | None) -> Evidence:
        if failure is None:
            return "hang"
        raised_in_test = failure.path is not None and self.context.project.is_test(failure.path)
        return evidence_of(failure, self.new_names if raised_in_test else ())

    def _confirmed(self, suite_run: SuiteRun, tests: Sequence[str]) -> set[str]:
        control = self.variants.run(suite_run, {}, TestFilter.of(tests), suite_run.experiment_timeout)
        if not (sound := [test for test in tests if control.outcomes.get(test) == "passed"]):
            self._hindered("copy", test=tests[0])
            return set()
        again = _Results(
            self.variants.run(
                suite_run, self.edits, TestFilter.of(sound), min(suite_run.experiment_timeout, 3 * control.seconds + 5)
            )
        )
        if not (confirmed := {test for test in sound if again(test) in ("failed", "error")}):
            self._hindered("flaky", test=sound[0])
        return confirmed

    def _hindered(self, key: str, **facts: object) -> None:
        self.obstacle = self.obstacle or self.context.settings.say(f"obstacle.{key}", **facts)


class _Results:
    """How each test of a run ended. None for one that did not run."""

    def __init__(self, run: PytestResult) -> None:
        self._run, self._failures = run, {failure.test: failure for failure in run.failures}
        self._conftest = next((each for each in run.failures if each.test.endswith("conftest.py")), None)

    def failure(self, test: str) -> TestFailure | None:
        return self._failures.get(test) or self._failures.get(TestId(test).path) or self._conftest

    def __call__(self, test: str) -> Outcome | None:
        if self._run.outcomes.get(test) == "passed":
            return "passed"
        if failure := self.failure(test):
            return "failed" if failure.in_call else "error"
        return "failed" if test in self._run.unfinished_tests else None


def run_without_change(
    subject: SourceUnderTest, variants: VariantRunner, tested: TestResults
) -> tuple[list[Proof], Undoing | None]:
    context, undoing = subject.context, None
    tracer = tested.traces.tracer if tested.traces else None
    inquiry = _Inquiry(
        subject.context, variants, variants.scratch.base_contents(subject.files), tracer, subject.new_names
    )
    changed = []
    for suite_run in tested.runs:
        edited = subject.changed_tests(suite_run)
        changed.append(list(dict.fromkeys([*edited, *subject.tests_of_changed_fixtures(suite_run)])))
        # With the head's build in the copy, a test that passes there has not passed on the base.
        inquiry.compare(suite_run, changed[-1], listed=() if subject.compiled_files else set(edited))
    # A CI job does not know the pull request's title, so it treats every change as a fix.
    if subject.behavioural_files and (context.options.for_post or is_fix(context.pull_request.title)):
        for suite_run, tried in zip(tested.runs, map(set, changed), strict=True):
            if not inquiry.noticed:
                inquiry.compare(
                    suite_run, [test for test in subject.covering_tests(suite_run) if test not in tried], listed=()
                )
        if not inquiry.noticed:
            places = [place for place, _ in inquiry.indifferent.most_common()]
            undoing = Undoing(
                tests=inquiry.indifferent.total(),
                covered=any(subject.changed_code_ran(suite_run) for suite_run in tested.runs),
                files=[path for suite, path in places if suite == places[0][0]][:_MOST_FILES],
                suite=places[0][0] if places else None,
                obstacle=inquiry.obstacle or _unseen(tested, subject),
            )
    return strongest_first(inquiry.proof), undoing


def strongest_first(proof: Sequence[Proof]) -> list[Proof]:
    return sorted(proof, key=lambda each: (*get_args(Evidence), None).index(each.evidence))[:_MOST_SHOWN]


def _unseen(tested: TestResults, subject: SourceUnderTest) -> str | None:
    """Why tests that all passed may not have been tests of the base."""
    say = subject.context.settings.say
    if tested.omits_needed_suites and not subject.context.options.for_post:
        return say("obstacle.suite", suite=tested.suites_left_out[0].name)
    if broken := [suite.name for suite in tested.suites if suite.status in ("error", "skipped")]:
        return say("obstacle.suite", suite=broken[0])
    if stuck := [file.path for file in subject.files if file.status != "added" and not file.old_blob]:
        return say("obstacle.link", path=stuck[0])
    return say("obstacle.compiled", path=subject.compiled_files[0]) if subject.compiled_files else None
