"""Runs a few of a suite's tests on another version of the source, in a sandboxed copy of the working tree."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from checks.context import RunContext
from checks.core.observation import Observation
from checks.core.paths import join_paths
from checks.core.test_id import TestId
from checks.git.scratch_copy import ScratchCopy
from checks.runner.coverage_data import read_traces
from checks.runner.invocation import PytestInvocation, TestFilter
from checks.runner.per_test_coverage import PerTestCoverage
from checks.runner.progress import repeat_progress
from checks.runner.pytest_result import PytestResult, ShadowedImport
from checks.runner.sandbox import Sandbox
from checks.runner.tracer import DATA_FILE, Tracer

FileContents = Mapping[str, bytes | None]  # of the files that differ from the working tree; None for no file


@dataclass(frozen=True)
class SuiteRun:
    """A suite as it ran on the working tree. `per_test_coverage` is None where coverage was not measured."""

    invocation: PytestInvocation
    result: PytestResult
    per_test_coverage: PerTestCoverage | None = None

    @cached_property
    def test_functions(self) -> list[str]:
        """The test functions that ran."""
        ended = (test for test, outcome in self.result.outcomes.items() if outcome == "passed")
        failed = (failure.test for failure in self.result.failures if not failure.is_collection_error)
        return list(dict.fromkeys(TestId(test).function for test in (*ended, *failed)))

    @property
    def experiment_timeout(self) -> float:
        """How long some of its tests may take elsewhere before they count as hung."""
        return min(self.invocation.suite.timeout, 3 * self.result.seconds + 10)

    @property
    def rerun_timeout(self) -> float:
        """How long a repeat of the selection may take. A run that `-x` ended early does not show what it needs."""
        return self.experiment_timeout if self.result.complete else self.invocation.suite.timeout


class VariantRunner:
    """Runs code that the user did not choose to run: mutants, and the base version of the change."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.scratch = ScratchCopy(context.repository, context.project.files)
        self._roots = context.project.source_roots
        self.observations: list[Observation] = []  # why experiments were skipped
        self.passes_unmodified: dict[
            str, bool
        ] = {}  # of each test function tried on the unchanged copy, whether it passed

    def may_run(self) -> bool:
        """Whether experiments are safe on this machine. If they are not, a note records that some were skipped."""
        disposable = self._context.policy.disposable
        if self._sandbox or disposable is True or (disposable == "ci" and os.environ.get("CI") == "true"):
            return True
        self.observations = [Observation("run-no-sandbox")]
        return False

    @cached_property
    def _sandbox(self) -> Sandbox | None:
        return Sandbox.find(self.scratch.root, [self._context.project.top, self._context.repository.common_dir])

    def run(
        self, suite_run: SuiteRun, edits: FileContents, pick: TestFilter, seconds: float, tracer: Tracer | None = None
    ) -> PytestResult:
        """With a `tracer`, child processes too are watched for imports from the working tree."""
        if not self.may_run():
            raise RuntimeError("An experiment was started without a sandbox.")
        run = self._run(suite_run, edits, pick, seconds, tracer)
        # An editable install leads back to the working tree. Its folder in the copy then has to come first.
        if found := [root for root in map(self._root_of, run.shadowed_imports) if root not in (None, *self._roots)]:
            self._roots = tuple(dict.fromkeys([*(root or "" for root in found), *self._roots]))
            run = self._run(suite_run, edits, pick, seconds, tracer)
        if not edits and not run.shadowed_imports:
            self.passes_unmodified |= {
                TestId(test).function: True for test, outcome in run.outcomes.items() if outcome == "passed"
            }
            self.passes_unmodified |= {TestId(failure.test).function: False for failure in run.failures}
        return run

    def close(self) -> None:
        self.scratch.close()

    def _run(
        self, suite_run: SuiteRun, edits: FileContents, pick: TestFilter, seconds: float, tracer: Tracer | None
    ) -> PytestResult:
        original, invocation = self._context.project, suite_run.invocation
        private = self.scratch.private_environment()
        project = replace(original, top=self.scratch.reset(edits), source_roots=self._roots)
        watched = sorted({*self._context.changed_modules, *(path for path in edits if path.endswith(".py"))})
        env = private | {name: self._moved(value) for name, value in invocation.env.items()}
        if self._sandbox:  # bytecode saves time, and cannot be written outside the copy
            env["PYTHONDONTWRITEBYTECODE"] = ""
        trial = replace(
            invocation.with_timeout(seconds),
            interpreter=replace(invocation.interpreter, project=project),
            env=env,
            test_filter=replace(pick, only=pick.only and [self._moved(test) for test in pick.only]),
            watched=watched,
            original=original.top,
            enforce_cov_fail_under=False,
            sandbox=self._sandbox,
        )
        spied: Sequence[Path] = [original.top / path for path in watched if path in original.files]
        folder = self.scratch.root / "run"  # the next `show` removes it
        folder.mkdir()
        with repeat_progress(invocation.name, "in-copy", self._context.settings.say) as show:
            run = trial.run(folder, replace(tracer, watched_in_subprocesses=spied) if tracer and spied else None, show)
        for file, _ in read_traces(folder, DATA_FILE):
            path = Path(file).relative_to(original.top).as_posix()
            stranger = ShadowedImport(path, original.module_name(path) or Path(path).stem, file)
            run = replace(run, shadowed_imports=(*run.shadowed_imports, stranger))
        return replace(
            run,
            failures=tuple(replace(failure, test=self._moved_back(failure.test)) for failure in run.failures),
            unfinished_tests=tuple(map(self._moved_back, run.unfinished_tests)),
            outcomes={self._moved_back(test): outcome for test, outcome in run.outcomes.items()},
        )

    def _moved_back(self, test: str) -> str:
        """A test's parameters may be the absolute paths of its data."""
        return test.replace(str(self.scratch.top), str(self._context.project.top))

    def _moved(self, value: str) -> str:
        return value.replace(str(self._context.project.top), str(self.scratch.top))

    def _root_of(self, stranger: ShadowedImport) -> str | None:
        """The folder of the repository that would give the module its name."""
        stem, name = stranger.path.removesuffix(".py").removesuffix("/__init__"), stranger.module.replace(".", "/")
        return join_paths("", stem.removesuffix(name)) if f"/{stem}".endswith(f"/{name}") else None
