"""Runs some of a suite's tests on a *variant* of the source, such as a mutant or the base version of the change.

Such a run is an *experiment*. The user did not choose to run that code, and a mutant of a clean-up function may delete
the wrong files. So an experiment runs in a scratch copy of the working tree, inside a sandbox.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from checks.context import RunContext
from checks.core.errors import CannotCheck
from checks.core.observation import Observation
from checks.core.paths import join_paths
from checks.core.test_id import TestId
from checks.git.scratch_copy import BaseEdits, ScratchCopy
from checks.python.interpreter import Interpreter
from checks.python.project import Project
from checks.runner.base_build import BuildFailed, build_in_overlay
from checks.runner.coverage_data import read_traces
from checks.runner.forked_experiments import ForkedExperiments
from checks.runner.invocation import PytestInvocation, TestFilter
from checks.runner.per_test_coverage import PerTestCoverage
from checks.runner.progress import announce_step, extra_run_progress
from checks.runner.pytest_result import PytestResult, ShadowedImport
from checks.runner.run_pytest import run_pytest
from checks.runner.sandbox import Sandbox
from checks.runner.shell import ShellResult
from checks.runner.tracer import DATA_FILE, Tracer

FileContents = Mapping[str, bytes | None]
"""The content of each file in which a variant differs from the working tree. None means that the file is absent."""

# An experiment counts as hung after this multiple of the suite's normal duration, plus a margin for starting up.
_TIMEOUT_FACTOR = 3
_TIMEOUT_MARGIN_SECONDS = 10


@dataclass(frozen=True)
class SuiteRun:
    """A run of a suite on the working tree. Experiments repeat its invocation, and are compared with its result."""

    invocation: PytestInvocation
    result: PytestResult
    per_test_coverage: PerTestCoverage | None = None
    """None if coverage was not measured."""

    @cached_property
    def test_functions(self) -> list[TestId]:
        """The IDs, without parameters, of the tests that passed or failed."""
        passed = [test for test, outcome in self.result.outcomes.items() if outcome == "passed"]
        failed = [failure.test for failure in self.result.failures if not failure.is_collection_error]
        return list(dict.fromkeys(test.function for test in passed + failed))

    @property
    def experiment_timeout(self) -> float:
        """The seconds after which an experiment with some of these tests counts as hung."""
        return min(self.invocation.suite.timeout, _TIMEOUT_FACTOR * self.result.seconds + _TIMEOUT_MARGIN_SECONDS)

    @property
    def rerun_timeout(self) -> float:
        """The seconds that a repeat of the whole run may take. A run that `-x` cut short is no guide to that."""
        return self.experiment_timeout if self.result.complete else self.invocation.suite.timeout


class VariantRunner:
    """Runs the experiments of all steps, one at a time, in a single scratch copy that it resets before each."""

    def __init__(self, context: RunContext, is_isolated: bool = False) -> None:
        self._context = context
        self._is_isolated = is_isolated
        self._source_roots = context.project.source_roots
        self.scratch = ScratchCopy(context.repository, context.project.files)
        self.observations: list[Observation] = []
        """The note that experiments were skipped, if any were."""
        self.passes_unmodified: dict[TestId, bool] = {}
        """Whether each test function passed in the copy without any edits, for those that were tried there."""
        self._forked_by_suite: dict[str, ForkedExperiments] = {}

    def may_run(self) -> bool:
        """Return whether experiments are safe on this machine. If they are not, record a note for the report."""
        if not self._is_safe:
            self.observations = [Observation("run-no-sandbox")]
        return self._is_safe

    def isolated_runner(self) -> "VariantRunner":
        """Return a runner with another copy, for generated inputs: its sandbox also denies the network and signals."""
        runner = VariantRunner(self._context, is_isolated=True)
        runner._source_roots = self._source_roots
        return runner

    def run(
        self,
        suite_run: SuiteRun,
        edits: FileContents,
        test_filter: TestFilter,
        timeout: float,
        tracer: Tracer | None = None,
    ) -> PytestResult:
        """Run tests on the working tree with `edits` applied. The caller must have checked `may_run`.

        If the tests import a changed file from the working tree instead of the copy, the result has a shadowed import.
        With a `tracer`, the tests' child processes are watched for that too.
        """
        return self.run_invocation(suite_run.invocation, edits, test_filter, timeout, tracer)

    def run_invocation(
        self,
        invocation: PytestInvocation,
        edits: FileContents,
        test_filter: TestFilter,
        timeout: float,
        tracer: Tracer | None = None,
    ) -> PytestResult:
        """Do what `run` does, for a suite that need not have run on the working tree."""
        if not self.may_run():
            raise RuntimeError("An experiment was started without a sandbox.")
        result = self._run_in_copy(invocation, edits, test_filter, timeout, tracer)
        # An editable install leads back to the working tree, unless the copy's folder comes first on the import path.
        missing_roots = self._missing_source_roots(result.shadowed_imports)
        if missing_roots:
            self._source_roots = (*missing_roots, *self._source_roots)
            result = self._run_in_copy(invocation, edits, test_filter, timeout, tracer)
        if not edits and not result.shadowed_imports:
            self._record_unmodified_outcomes(result)
        return result

    def run_forked(
        self,
        suite_run: SuiteRun,
        edits: FileContents,
        test_filter: TestFilter,
        timeout: float,
        tracer: Tracer | None = None,
    ) -> PytestResult:
        """Do what `run` does, but in a child of the suite's fork server if that is safe, which is much faster."""
        coverage = suite_run.per_test_coverage
        suite = suite_run.invocation.suite
        # No GPU driver survives a fork, and a fork server would import several test files into one process.
        needs_new_process = suite.hardware or suite.isolate or self._needs_build(edits)
        if coverage and not needs_new_process and self.may_run():
            invocation = self.invocation_in_copy(suite_run.invocation.with_timeout(timeout), edits, test_filter)
            experiments = self._forked_experiments(suite_run, coverage)
            with extra_run_progress(invocation.name, "in-copy", self._context.settings.say) as show_progress:
                result = experiments.run(invocation, edits, self._import_tracer(invocation, tracer), show_progress)
            if result and not self._shadowed_imports_of_children():
                return self._as_seen_from_working_tree(result)
        return self.run(suite_run, edits, test_filter, timeout, tracer)

    def prepare_copy(self, interpreter: Interpreter, edits: FileContents) -> Interpreter:
        """Make the copy hold a variant, and return the Python that runs it. This may raise `BuildFailed`."""
        env = self.scratch.private_environment()
        self.scratch.reset(edits)
        in_copy = replace(interpreter, project=self._project_in_copy)
        if self._context.build is None or not self._needs_build(edits):
            return in_copy
        announce_step(self._context.settings.say("build.base-progress"))
        return build_in_overlay(self._context.build, in_copy, self.scratch, env, self.sandbox)

    def prepare(self) -> None:
        """Find the sandbox and make the copy now, so that the first experiment starts sooner."""
        if self._is_safe:
            self.scratch.private_environment()
            with suppress(CannotCheck):  # the first experiment reports this, if there is one
                self.scratch.reset({})

    def close(self) -> None:
        try:
            for experiments in self._forked_by_suite.values():
                experiments.close()
        finally:
            self.scratch.close()

    @cached_property
    def sandbox(self) -> Sandbox | None:
        protected = [self._context.project.top, self._context.repository.common_dir]
        return Sandbox.find(self.scratch.root, protected, self._is_isolated)

    @property
    def _project_in_copy(self) -> Project:
        return replace(self._context.project, top=self.scratch.top, source_roots=self._source_roots)

    @property
    def _is_safe(self) -> bool:
        # A generated input must not reach other machines, however disposable this one is.
        return self.sandbox is not None or (self._is_machine_disposable() and not self._is_isolated)

    def _is_machine_disposable(self) -> bool:
        """Return whether the policy says that nothing on this machine needs protecting."""
        disposable = self._context.policy.disposable
        if disposable == "ci":
            return os.environ.get("CI") == "true"
        return disposable is True

    def _run_in_copy(
        self,
        original: PytestInvocation,
        edits: FileContents,
        test_filter: TestFilter,
        timeout: float,
        tracer: Tracer | None,
    ) -> PytestResult:
        invocation = self.invocation_in_copy(original.with_timeout(timeout), edits, test_filter)
        try:
            invocation = replace(invocation, interpreter=self.prepare_copy(original.interpreter, edits))
        except BuildFailed as error:
            return self._as_failed_build(error.result)
        with extra_run_progress(invocation.name, "in-copy", self._context.settings.say) as show_progress:
            import_tracer = self._import_tracer(invocation, tracer)
            result = run_pytest(invocation, self.scratch.run_folder, import_tracer, show_progress)
        if self._needs_build(edits):
            result = replace(result, shadowed_imports=(*result.shadowed_imports, *self._unbuilt_extensions(result)))
        return self._as_seen_from_working_tree(result)

    def _needs_build(self, edits: FileContents) -> bool:
        return self._context.build is not None and isinstance(edits, BaseEdits)

    def _as_failed_build(self, result: ShellResult) -> PytestResult:
        log = result.log.read_text(errors="replace")
        self._context.cache.write("logs/build/base.log", log)
        cause = self._context.settings.say("build.base-failed", cause="`.git/checks/logs/build/base.log`")
        return PytestResult("refused", f"exit {result.exit_code}", result.seconds, usage_error=cause)

    def _unbuilt_extensions(self, result: PytestResult) -> list[ShadowedImport]:
        """Return the project's extension modules that came from the head's build, and not from that of the copy."""
        project = self._context.project
        modules = (project.module_name(path) for path in project.files if path.endswith("/__init__.py"))
        packages = {module.partition(".")[0] for module in modules if module} - sys.stdlib_module_names
        foreign = []
        for module, file in result.extension_modules.items():
            if module.partition(".")[0] in packages and not file.resolve().is_relative_to(self.scratch.root):
                foreign.append(ShadowedImport(module, module, str(file)))
        return foreign

    def _forked_experiments(self, suite_run: SuiteRun, coverage: PerTestCoverage) -> ForkedExperiments:
        name = suite_run.invocation.name
        if name not in self._forked_by_suite:
            likely_tests: list[TestId] = []
            if "mutants" not in self._context.options.skip:
                for file in self._context.change.files:
                    if file.path in self._context.changed_modules:
                        likely_tests += coverage.tests_covering(file.path, file.added_lines)
            self._forked_by_suite[name] = ForkedExperiments(self.scratch, coverage, likely_tests)
        return self._forked_by_suite[name]

    def _import_tracer(self, invocation: PytestInvocation, tracer: Tracer | None) -> Tracer | None:
        """Return a tracer that notices if a child process of the tests runs a changed file of the working tree."""
        project = self._context.project
        working_tree_files = [project.top / path for path in invocation.watched_sources if path in project.files]
        if tracer and working_tree_files:
            return replace(tracer, watched_in_subprocesses=working_tree_files)
        return None

    def invocation_in_copy(
        self, invocation: PytestInvocation, edits: FileContents, test_filter: TestFilter
    ) -> PytestInvocation:
        """Return an invocation that runs in the copy instead of in the working tree. A `reset` must follow."""
        env = self.scratch.private_environment()
        for name, value in invocation.env.items():
            env[name] = self._with_copy_paths(value)
        if self.sandbox:  # bytecode saves time, and the sandbox keeps it from being written outside the copy
            env["PYTHONDONTWRITEBYTECODE"] = ""
        if test_filter.only:
            test_filter = replace(test_filter, only=[TestId(self._with_copy_paths(test)) for test in test_filter.only])

        edited_modules = [path for path in edits if path.endswith(".py")]
        return replace(
            invocation,
            interpreter=replace(invocation.interpreter, project=self._project_in_copy),
            env=env,
            test_filter=test_filter,
            watched_sources=sorted({*self._context.changed_modules, *edited_modules}),
            original_top=self._context.project.top,
            enforce_cov_fail_under=False,
            sandbox=self.sandbox,
        )

    def _shadowed_imports_of_children(self) -> list[ShadowedImport]:
        """Return the working tree's files that ran in child processes. coverage.py recorded no other files."""
        project = self._context.project
        shadowed_imports = []
        for file, _ in read_traces(self.scratch.run_folder, DATA_FILE):
            path = Path(file).relative_to(project.top).as_posix()
            shadowed_imports.append(ShadowedImport(path, project.module_name(path) or Path(path).stem, file))
        return shadowed_imports

    def _with_copy_paths(self, text: str) -> str:
        return text.replace(str(self._context.project.top), str(self.scratch.top))

    def _as_seen_from_working_tree(self, result: PytestResult) -> PytestResult:
        """Add the children's shadowed imports, and give the tests the IDs that they have in the working tree.

        The IDs differ if a test's parameter is an absolute path.
        """
        copy_top = str(self.scratch.top)
        working_tree_top = str(self._context.project.top)

        def original_id(test: TestId) -> TestId:
            return TestId(test.replace(copy_top, working_tree_top))

        return replace(
            result,
            shadowed_imports=(*result.shadowed_imports, *self._shadowed_imports_of_children()),
            failures=tuple(replace(failure, test=original_id(failure.test)) for failure in result.failures),
            unfinished_tests=tuple(original_id(test) for test in result.unfinished_tests),
            outcomes={original_id(test): outcome for test, outcome in result.outcomes.items()},
        )

    def _missing_source_roots(self, shadowed_imports: Sequence[ShadowedImport]) -> list[str]:
        """Return the folders that must be added to the import path for these modules to be found in the copy."""
        missing_roots = []
        for shadowed_import in shadowed_imports:
            root = _source_root(shadowed_import.path, shadowed_import.module)
            if root is not None and root not in self._source_roots and root not in missing_roots:
                missing_roots.append(root)
        return missing_roots

    def _record_unmodified_outcomes(self, result: PytestResult) -> None:
        for test, outcome in result.outcomes.items():
            if outcome == "passed":
                self.passes_unmodified[test.function] = True
        for failure in result.failures:
            self.passes_unmodified[failure.test.function] = False


def _source_root(path: str, module: str) -> str | None:
    """Return the folder from which `path` is imported as `module`, such as `src` for `src/shop/cart.py`, if any."""
    path_without_suffix = path.removesuffix(".py").removesuffix("/__init__")
    module_as_path = module.replace(".", "/")
    if not f"/{path_without_suffix}".endswith(f"/{module_as_path}"):
        return None
    return join_paths("", path_without_suffix.removesuffix(module_as_path))
