"""Describes one pytest run of a suite, and writes the shell command with which a user can repeat its failures."""

import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from checks.core.paths import relative_path
from checks.core.policy import Suite
from checks.core.test_id import TestId
from checks.python.interpreter import Interpreter
from checks.runner.sandbox import Sandbox

MAX_TESTS_WITHOUT_XDIST = 20  # starting pytest-xdist's workers would take longer than running so few tests
_MAX_RERUN_TARGETS = 10
# An option of pytest-xdist, alone or with its value attached: `-n`, `-n4`, `-nauto`, `--dist=loadfile`
_XDIST_OPTION = re.compile(r"-n\w*|--(?:numprocesses|dist)(?:=.*)?")
_XDIST_OPTIONS_BEFORE_VALUE = ("-n", "--numprocesses", "--dist")


@dataclass(frozen=True)
class TestFilter:
    """Which of a suite's tests run. By default they all do. An ID without parameters stands for all of its cases."""

    files: Collection[str] | None = None
    """The test files that run, or None for all of them."""
    only: Sequence[TestId] | None = None
    """The only tests, or whole files, that run. None means every test in `files`."""
    deselected: Collection[str] = ()
    """The IDs of the tests in `files` that do not run."""
    fail_fast: bool = False
    """Whether to run `only` in the order given, and to stop at the first failure."""
    collects_other_files: bool = True
    """Whether the test files that are not in `files` are still imported, as they are in a run of the whole suite."""

    @classmethod
    def of(cls, tests: Sequence[str], fail_fast: bool = False) -> "TestFilter":
        """Return the filter that runs just these tests."""
        test_ids = [TestId(test) for test in tests]
        return cls(
            files={test.path for test in test_ids}, only=test_ids, fail_fast=fail_fast, collects_other_files=False
        )


@dataclass(frozen=True)
class PytestInvocation:
    """Everything that `run_pytest` needs to know to run a suite once."""

    interpreter: Interpreter
    name: str
    """The suite's name in the policy."""
    suite: Suite
    env: Mapping[str, str]
    """The environment variables to add: the suite's own, and those that tell the tests which device they have."""
    test_filter: TestFilter = field(default_factory=TestFilter)
    watched_sources: Sequence[str] = ()
    """If the tests import another copy of one of these files, the result has a `ShadowedImport`."""
    original_top: Path | None = None
    """The working tree, if the tests run in a copy of it."""
    enforce_cov_fail_under: bool = False
    """Whether pytest-cov's threshold applies. It makes sense only for a run of the whole suite."""
    keep_going: bool = False
    """Whether to override the project's `-x`, so that a tolerated failure does not hide the tests after it."""
    sandbox: Sandbox | None = None
    serves_programs: bool = False
    """Whether pytest runs the `compare` step's programs instead of the tests. It must be given a fork socket."""
    roots_added_by_pytest: Collection[str] = ()
    """The source roots that pytest's `pythonpath` setting names, which `checks` leaves out of `PYTHONPATH`.

    Adding them too would hide a change that breaks that setting, and would let child processes import what they cannot
    import under plain pytest.
    """

    def with_timeout(self, seconds: float) -> "PytestInvocation":
        return replace(self, suite=self.suite.model_copy(update={"timeout": seconds}))

    def as_argument(self, test: TestId) -> str:
        """Return the command-line argument that names `test` to a pytest that runs in the project's folder."""
        path = relative_path(test.path, self.interpreter.project.root)
        if path.startswith(("-", "@")):  # pytest would take it for an option, or for a file of arguments
            path = f"./{path}"
        return test.with_path(path)

    def rerun_command(self, tests: Sequence[str]) -> str:
        """Return the command that runs `tests` with plain pytest, for a POSIX shell at the top of the repository."""
        project = self.interpreter.project
        suite_args: Sequence[str] = self.suite.args
        if len(tests) <= MAX_TESTS_WITHOUT_XDIST:
            suite_args = _without_xdist_options(suite_args)
        targets = _shorten_targets([TestId(test) for test in tests])
        if any(target.endswith("conftest.py") for target in targets):  # it holds no tests, so the suite has to run
            targets = [TestId(target) for target in project.suite_targets[self.name]]

        assignments = [f"{name}={shlex.quote(value)}" for name, value in self._rerun_environment().items()]
        pytest_command = [self._rerun_python(), "-m", "pytest", *suite_args, *map(self.as_argument, targets)]
        command = " ".join([*assignments, shlex.join(pytest_command)])
        if project.root:
            return f"(cd {shlex.quote(project.root)} && {command})"
        return command

    def _rerun_environment(self) -> dict[str, str]:
        """Return the suite's variables, with the source roots that `python -m pytest` would not find by itself."""
        project = self.interpreter.project
        already_importable = {project.root, *self.roots_added_by_pytest}
        roots = [relative_path(root, project.root) for root in project.source_roots if root not in already_importable]
        env = dict(self.env)
        if roots:
            env["PYTHONPATH"] = join_search_path(*roots, env.get("PYTHONPATH", ""))
        return env

    def _rerun_python(self) -> str:
        """Return the interpreter's path, which is relative if it lies in the project's own `.venv`."""
        python = self.interpreter.path
        project_folder = self.interpreter.project.folder
        if python.parent.is_relative_to(project_folder / ".venv"):
            return str(python.relative_to(project_folder))
        return str(python)


def join_search_path(*entries: str) -> str:
    """Join entries as in `PYTHONPATH`. Empty ones are dropped, since they would stand for the current folder."""
    return os.pathsep.join(entry for entry in entries if entry)


def _shorten_targets(tests: list[TestId]) -> list[TestId]:
    """Keep a command short: in place of many tests name their functions, and in place of many functions their files."""
    if len(tests) <= _MAX_RERUN_TARGETS:
        return tests
    functions = list(dict.fromkeys(test.function for test in tests))
    if len(functions) <= _MAX_RERUN_TARGETS:
        return functions
    return list(dict.fromkeys(TestId(test.path) for test in tests))


def _without_xdist_options(args: Sequence[str]) -> list[str]:
    kept = []
    previous = ""
    for arg in args:
        is_value_of_option = previous in _XDIST_OPTIONS_BEFORE_VALUE
        if not is_value_of_option and not _XDIST_OPTION.fullmatch(arg):
            kept.append(arg)
        previous = arg
    return kept
