"""The `proof` step: undoes the change's source, and sees whether a test notices."""

import posixpath
import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import get_args

from checks.model.reach import file_of, function_of
from checks.model.report import Evidence, Outcome, Proof, Undoing
from checks.model.suite_run import Failure, SuiteRun
from checks.rules.proof import Claim, evidence_of, is_fix, review_proof, trailer_reason
from checks.steps.draft import Draft
from checks.steps.lint import checklist_reason
from checks.steps.subject import Subject
from checks.steps.tests import Tested
from checks.steps.variants import Contents, Ran, VariantRunner
from checks.steps.work import Work
from checks.testing.interpreter import Interpreter
from checks.testing.runner import Invocation, Pick
from checks.testing.tracing import Tracer

_MOST_CONFIRMED = 100
_MOST_SHOWN = 500
_MOST_PLACES = 3
_MOST_FILES = 5


@dataclass
class _Inquiry:
    work: Work
    variants: VariantRunner
    edits: Contents
    tracer: Tracer | None
    new_names: Collection[str]
    proof: list[Proof] = field(default_factory=list)
    indifferent: Counter[tuple[str, str]] = field(default_factory=Counter)  # tests that passed, by suite and file
    obstacle: str | None = None

    @property
    def noticed(self) -> bool:
        return any(each.evidence for each in self.proof)

    def compare(self, ran: Ran, functions: Sequence[str], listed: Collection[str]) -> None:
        """A failure counts once the same test has passed on the head in that very copy, and then failed again.

        The `listed` test functions enter the report even if they pass either way.
        """
        if not functions:
            return
        wanted = set(functions)
        tests = [
            test for test in (*ran.run.outcomes, *(f.test for f in ran.run.failures)) if function_of(test) in wanted
        ]
        base = self.variants.run(ran, self.edits, Pick.of(functions), ran.patience, self.tracer)
        if base.strangers:
            self._hindered("foreign", copy=base.strangers[0].copy)
            return
        head_of, base_of = _Results(ran.run), _Results(base)
        suspects = [test for test in tests if head_of(test) == "passed" and base_of(test) in ("failed", "error")]
        confirmed = self._confirmed(ran, suspects[:_MOST_CONFIRMED]) if suspects else set()
        if not suspects and not base.complete:
            self._hindered("stopped", error=base.complaint)
        known = {*tests, *(failure.test for failure in ran.run.tolerated)}
        if strays := [each.test for each in base.failures if not each.collecting and each.test not in known]:
            self._hindered("unmatched", test=strays[0])
        for test in tests:
            head, before = head_of(test), base_of(test)
            if head == before == "passed":
                self.indifferent[ran.invocation.name, file_of(test)] += 1
            if head and before and (function_of(test) in listed or test in confirmed or head != "passed"):
                failure = base_of.failure(test)
                evidence = self._evidence(failure) if test in confirmed else None
                message = failure.message if failure else None
                self.proof.append(Proof(test=test, base=before, head=head, evidence=evidence, message=message))

    def _evidence(self, failure: Failure | None) -> Evidence:
        if failure is None:
            return "hang"
        raised_in_test = failure.path is not None and self.work.project.is_test(failure.path)
        return evidence_of(failure, self.new_names if raised_in_test else ())

    def _confirmed(self, ran: Ran, tests: Sequence[str]) -> set[str]:
        control = self.variants.run(ran, {}, Pick.of(tests), ran.patience)
        if not (sound := [test for test in tests if control.outcomes.get(test) == "passed"]):
            self._hindered("copy", test=tests[0])
            return set()
        again = _Results(self.variants.run(ran, self.edits, Pick.of(sound), min(ran.patience, 3 * control.seconds + 5)))
        if not (confirmed := {test for test in sound if again(test) in ("failed", "error")}):
            self._hindered("flaky", test=sound[0])
        return confirmed

    def _hindered(self, key: str, **facts: object) -> None:
        self.obstacle = self.obstacle or self.work.settings.say(f"obstacle.{key}", **facts)


class _Results:
    """How each test of a run ended. None for one that did not run."""

    def __init__(self, run: SuiteRun) -> None:
        self._run, self._failures = run, {failure.test: failure for failure in run.failures}
        self._conftest = next((each for each in run.failures if each.test.endswith("conftest.py")), None)

    def failure(self, test: str) -> Failure | None:
        return self._failures.get(test) or self._failures.get(file_of(test)) or self._conftest

    def __call__(self, test: str) -> Outcome | None:
        if self._run.outcomes.get(test) == "passed":
            return "passed"
        if failure := self.failure(test):
            return "failed" if failure.in_call else "error"
        return "failed" if test in self._run.running else None


def prove(draft: Draft, work: Work, variants: VariantRunner, tested: Tested, any_title: bool, by_name: bool) -> None:
    """With `any_title` the evidence is gathered as for a fix, and judged by whoever knows the title."""
    subject = Subject(work)
    can_undo = bool(subject.files and work.change.merge_base)
    if can_undo and tested.suites and not variants.may_run():
        return
    draft.steps.append("proof")
    if not can_undo:
        return
    if tested.stale_builds:
        draft.undoing = Undoing(obstacle=work.settings.say("obstacle.stale", path=tested.stale_builds[0].source))
    else:
        _gather_proof(draft, subject, variants, tested, any_title, by_name)
    if not any_title:
        judge_proof(draft, work, next((ran.invocation.interpreter for ran in tested.suites), None))


def _gather_proof(
    draft: Draft, subject: Subject, variants: VariantRunner, tested: Tested, any_title: bool, by_name: bool
) -> None:
    tracer = tested.traced.tracer if tested.traced else None
    inquiry = _Inquiry(subject.work, variants, variants.scratch.undone(subject.files), tracer, subject.new_names)
    changed = []
    for ran in tested.suites:
        edited = subject.changed_tests(ran)
        changed.append(list(dict.fromkeys([*edited, *subject.tests_of_changed_fixtures(ran)])))
        # With the head's build in the copy, a test that passes there has not passed on the base.
        inquiry.compare(ran, changed[-1], listed=() if subject.compiled_files else set(edited))
    if subject.behavioural and (any_title or is_fix(draft.pr.title)):
        for ran, tried in zip(tested.suites, map(set, changed), strict=True):
            if not inquiry.noticed:
                inquiry.compare(ran, [test for test in subject.covering(ran) if test not in tried], listed=())
        if not inquiry.noticed:
            places = [place for place, _ in inquiry.indifferent.most_common()]
            draft.undoing = Undoing(
                tests=inquiry.indifferent.total(),
                covered=any(subject.was_run(ran) for ran in tested.suites),
                files=[path for suite, path in places if suite == places[0][0]][:_MOST_FILES],
                suite=places[0][0] if places else None,
                obstacle=inquiry.obstacle or _unseen(draft, subject, by_name and not any_title),
            )
    draft.proof = strongest_first(inquiry.proof)


def strongest_first(proof: Sequence[Proof]) -> list[Proof]:
    return sorted(proof, key=lambda each: (*get_args(Evidence), None).index(each.evidence))[:_MOST_SHOWN]


def judge_proof(draft: Draft, work: Work, interpreter: Interpreter | None = None) -> None:
    subject = Subject(work)
    if not is_fix(draft.pr.title) or not subject.behavioural:
        draft.undoing = None
        return
    places = [(file.path, subject.first_line(file)) for file in subject.behavioural[:_MOST_PLACES]]
    covering = [path for path in draft.undoing.files if path in work.project.files] if draft.undoing else []
    command = _command(draft, subject, covering, interpreter or Interpreter(Path("python"), work.project))
    excuse = (checklist_reason(draft) or trailer_reason(work.change.commits)) if draft.undoing else None
    claim = Claim(places, _nearest(places[0][0], covering or sorted(work.project.test_modules)), command, excuse)
    draft.observations += review_proof(draft.proof, draft.undoing, claim)


def _unseen(draft: Draft, subject: Subject, by_name: bool) -> str | None:
    """Why tests that all passed may not have been tests of the base."""
    say = draft.settings.say
    if by_name and draft.left_out:
        return say("obstacle.suite", suite=draft.left_out[0].name)
    if broken := [suite.name for suite in draft.suites if suite.status in ("error", "skipped")]:
        return say("obstacle.suite", suite=broken[0])
    if stuck := [file.path for file in subject.files if file.status != "added" and not file.old_blob]:
        return say("obstacle.link", path=stuck[0])
    return say("obstacle.compiled", path=subject.compiled_files[0]) if subject.compiled_files else None


def _nearest(source: str, tests: Sequence[str]) -> str | None:
    """The one that is named after the module, or else the first."""
    names = {posixpath.basename(path): path for path in reversed(tests)}
    named = get_close_matches(f"test_{Path(source).stem.lstrip('_')}.py", names, 1, cutoff=0.85)
    return names[named[0]] if named else next(iter(tests), None)


def _command(draft: Draft, subject: Subject, tests: Sequence[str], interpreter: Interpreter) -> str | None:
    """It takes the change out of the working tree and puts it back, and the patch stays on disk meanwhile."""
    name = draft.undoing.suite if draft.undoing else None
    if not name or not tests or not (suite := draft.settings.policy.suites.get(name)):
        return None
    paths = shlex.join(path for file in subject.files for path in (file.path, file.old_path) if path)
    diff = f"git diff-index -p --binary {subject.work.change.merge_base:.10}"
    pytest = Invocation(interpreter, name, suite, suite.env).rerun_command(tests)
    return f'p=$(mktemp); {diff} -- {paths} > "$p" && git apply -R "$p" && {{ {pytest}; git apply "$p"; }}'
