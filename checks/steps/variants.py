"""Runs a few of a suite's tests on another version of the source, in a sandboxed copy of the working tree."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from checks.model.finding import Observation
from checks.model.paths import join
from checks.model.reach import Reach, function_of
from checks.model.suite_run import Stranger, SuiteRun
from checks.report.progress import repeat_progress
from checks.sources.coverage.coverage_data import read_folder
from checks.sources.scratch import Scratch
from checks.steps.work import Work
from checks.testing.runner import Invocation, Pick
from checks.testing.sandbox import Sandbox
from checks.testing.tracing import DATA_FILE, Tracer

Contents = Mapping[str, bytes | None]  # of the files that differ from the working tree; None for no file


@dataclass(frozen=True)
class Ran:
    """A suite as it ran on the working tree. `reach` is None where coverage was not measured."""

    invocation: Invocation
    run: SuiteRun
    reach: Reach | None = None

    @cached_property
    def functions(self) -> list[str]:
        """The test functions that ran."""
        ended = (test for test, outcome in self.run.outcomes.items() if outcome == "passed")
        failed = (failure.test for failure in self.run.failures if not failure.collecting)
        return list(dict.fromkeys(map(function_of, (*ended, *failed))))

    @property
    def patience(self) -> float:
        """How long some of its tests may take elsewhere before they count as hung."""
        return min(self.invocation.suite.timeout, 3 * self.run.seconds + 10)

    @property
    def rerun_timeout(self) -> float:
        """How long a repeat of the selection may take. A run that `-x` ended early does not show what it needs."""
        return self.patience if self.run.complete else self.invocation.suite.timeout


class VariantRunner:
    """Runs code that the user did not choose to run: mutants, and the base version of the change."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self.scratch = Scratch(work.repository, work.project.files)
        self._roots = work.project.source_roots
        self.notes: list[Observation] = []  # why experiments were skipped
        self.sound: dict[str, bool] = {}  # of each test function tried on the unchanged copy, whether it passed

    def may_run(self) -> bool:
        """Whether experiments are safe on this machine. If they are not, a note records that some were skipped."""
        disposable = self._work.settings.policy.disposable
        if self._sandbox or disposable is True or (disposable == "ci" and os.environ.get("CI") == "true"):
            return True
        self.notes = [Observation("run-no-sandbox")]
        return False

    @cached_property
    def _sandbox(self) -> Sandbox | None:
        return Sandbox.find(self.scratch.root, [self._work.project.top, self._work.repository.shared])

    def run(self, ran: Ran, edits: Contents, pick: Pick, seconds: float, tracer: Tracer | None = None) -> SuiteRun:
        """With a `tracer`, child processes too are watched for imports from the working tree."""
        if not self.may_run():
            raise RuntimeError("An experiment was started without a sandbox.")
        run = self._run(ran, edits, pick, seconds, tracer)
        # An editable install leads back to the working tree. Its folder in the copy then has to come first.
        if found := [root for root in map(self._root_of, run.strangers) if root not in (None, *self._roots)]:
            self._roots = tuple(dict.fromkeys([*(root or "" for root in found), *self._roots]))
            run = self._run(ran, edits, pick, seconds, tracer)
        if not edits and not run.strangers:
            self.sound |= {function_of(test): True for test, outcome in run.outcomes.items() if outcome == "passed"}
            self.sound |= {function_of(failure.test): False for failure in run.failures}
        return run

    def close(self) -> None:
        self.scratch.close()

    def _run(self, ran: Ran, edits: Contents, pick: Pick, seconds: float, tracer: Tracer | None) -> SuiteRun:
        original, invocation = self._work.project, ran.invocation
        private = self.scratch.private_environment()
        project = replace(original, top=self.scratch.show(edits), source_roots=self._roots)
        watched = sorted({*self._work.changed_modules, *(path for path in edits if path.endswith(".py"))})
        env = private | {name: self._moved(value) for name, value in invocation.env.items()}
        if self._sandbox:  # bytecode saves time, and cannot be written outside the copy
            env["PYTHONDONTWRITEBYTECODE"] = ""
        trial = replace(
            invocation.with_timeout(seconds),
            interpreter=replace(invocation.interpreter, project=project),
            env=env,
            pick=replace(pick, only=pick.only and [self._moved(test) for test in pick.only]),
            watched=watched,
            original=original.top,
            enforce_cov_fail_under=False,
            sandbox=self._sandbox,
        )
        spied: Sequence[Path] = [original.top / path for path in watched if path in original.files]
        folder = self.scratch.root / "run"  # the next `show` removes it
        folder.mkdir()
        with repeat_progress(invocation.name, "in-copy", self._work.settings.say) as show:
            run = trial.run(folder, replace(tracer, spied=spied) if tracer and spied else None, show)
        for file, _ in read_folder(folder, DATA_FILE):
            path = Path(file).relative_to(original.top).as_posix()
            stranger = Stranger(path, original.in_package(path) or Path(path).stem, file)
            run = replace(run, strangers=(*run.strangers, stranger))
        return replace(
            run,
            failures=tuple(replace(failure, test=self._moved_back(failure.test)) for failure in run.failures),
            running=tuple(map(self._moved_back, run.running)),
            outcomes={self._moved_back(test): outcome for test, outcome in run.outcomes.items()},
        )

    def _moved_back(self, test: str) -> str:
        """A test's parameters may be the absolute paths of its data."""
        return test.replace(str(self.scratch.top), str(self._work.project.top))

    def _moved(self, value: str) -> str:
        return value.replace(str(self._work.project.top), str(self.scratch.top))

    def _root_of(self, stranger: Stranger) -> str | None:
        """The folder of the repository that would give the module its name."""
        stem, name = stranger.path.removesuffix(".py").removesuffix("/__init__"), stranger.module.replace(".", "/")
        return join("", stem.removesuffix(name)) if f"/{stem}".endswith(f"/{name}") else None
