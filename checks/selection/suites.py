"""Decides which suites run, and with `--at-risk` which of their files. Whatever is in doubt runs.

A changed file can be linked to a suite in two ways. It is a *trigger* if it makes the suite run whole, because it
matches the suite's `paths`, configures it, or is data among its tests. Or the suite's tests import it. A changed file
that is linked to no suite could matter to any of them, so it makes them all run.
"""

import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from checks.core.messages import Clauses, Message, NameList, Phrase
from checks.core.paths import PathSet, is_within, parent_folders
from checks.core.policy import POLICY_FILE, Policy
from checks.core.shard import Shard
from checks.core.test_id import TestId
from checks.python.imports import ImportChain, ImportGraph
from checks.python.project import PYTEST_SETTINGS_FILES, Project, matches_file_pattern

# These files decide which packages are installed.
DEPENDENCY_FILES = (
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    ".python-version",
    "environment.y*ml",
    "Pipfile",
    "*.lock",
    "pylock*.toml",
    "*requirements*.txt",
    "*requirements*.in",
    "constraints*.txt",
    "requirements/*",
)
# These files decide what is installed or how pytest behaves, for everything in and below their folder.
SETTINGS_FILES = (*DEPENDENCY_FILES, *PYTEST_SETTINGS_FILES, POLICY_FILE, ".coveragerc")


@dataclass(frozen=True)
class SuiteChoice:
    """A suite, with the reason why it runs or is left out. The at-risk selection and `--shard` narrow it."""

    name: str
    reason: Phrase
    files: tuple[str, ...] | None = None
    """The test files that run, or None for the whole suite."""
    deselected: frozenset[TestId] = frozenset()
    """The test functions in `files` that do not run."""
    selected: tuple[TestId, ...] = ()
    """The test functions that do run, in those files that also have deselected ones."""
    excused: tuple[str, ...] = ()
    """The test files that import the change, but are left out because the history shows that no test there uses it."""
    shard: Shard | None = None
    shard_files: tuple[str, ...] | None = None
    """Those of the selected test files that belong to `shard`."""

    @property
    def files_to_run(self) -> tuple[str, ...] | None:
        return self.shard_files if self.shard else self.files


@dataclass(frozen=True)
class SuitePlan:
    selected: list[SuiteChoice]
    left_out: list[SuiteChoice]
    unassigned: Sequence[str] = ()
    """The changed test files that no suite runs."""
    always_whole: Collection[str] = ()
    """The names of the suites that the test history must not narrow, because their `paths` or settings changed."""


def plan_by_name(names: Sequence[str], policy: Policy, reason: Message) -> SuitePlan:
    """Return a plan that runs the named suites whole, whatever the change."""
    return SuitePlan(
        selected=[SuiteChoice(name, reason) for name in policy.suites if name in names],
        left_out=[SuiteChoice(name, Message("reason.not-asked")) for name in policy.suites if name not in names],
    )


@dataclass(frozen=True)
class _Triggers:
    """The changed files that make one suite run whole."""

    matching_paths: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    test_data: list[str] = field(default_factory=list)

    def reason(self) -> Message | None:
        if self.matching_paths:
            return Message("reason.paths", paths=NameList(self.matching_paths))
        if self.settings:
            return Message("reason.settings", paths=NameList(self.settings))
        if self.test_data:
            return Message("reason.data", paths=NameList(self.test_data))
        return None


@dataclass(frozen=True)
class SuiteSelector:
    """Works out which suites and test files a change can affect."""

    changed_paths: Sequence[str]
    """Each changed file, under every name by which the tests can reach it."""
    adds_or_deletes_files: bool
    project: Project
    graph: ImportGraph
    policy: Policy

    def whole_suites(self) -> SuitePlan:
        """Return the default plan, which leaves a suite out only if it has `paths` and the change cannot affect it."""
        selected, left_out = [], []
        for name, suite in self.policy.suites.items():
            reason = self._reason_to_run(name) if suite.paths else Message("reason.always")
            if reason:
                selected.append(SuiteChoice(name, reason))
            else:
                left_out.append(SuiteChoice(name, self._reason_to_leave_out(self._relevant_paths)))
        return SuitePlan(selected, left_out, self._unassigned_tests())

    def files_at_risk(self) -> SuitePlan:
        """Return the default plan, with each suite narrowed to the test files that can reach the change."""
        plan = self.whole_suites()
        paths = [path for path in self._relevant_paths if path in self._linked_paths or self.project.contains(path)]
        importers = self._importers(paths)
        selected = []
        left_out = list(plan.left_out)
        for suite in plan.selected:
            choice = self._narrow_to_files(suite.name, paths, importers)
            if choice.files == () and self.policy.suites[suite.name].hardware:
                left_out.append(choice)  # do not occupy a GPU just to count the tests that do not run
            else:
                selected.append(choice)
        always_whole = [name for name, found in self._triggers.items() if found.matching_paths or found.settings]
        return replace(plan, selected=selected, left_out=left_out, always_whole=always_whole)

    def _reason_to_run(self, name: str) -> Message | None:
        return (
            self._reason_to_run_whole(name, self._relevant_paths)
            or self._import_reason(name, self._importers_of_change)
            or self._deleted_test_reason(name)
        )

    def _narrow_to_files(self, name: str, paths: Sequence[str], importers: Mapping[str, ImportChain]) -> SuiteChoice:
        reason_to_run_whole = self._reason_to_run_whole(name, paths)
        if reason_to_run_whole:
            return SuiteChoice(name, reason_to_run_whole)
        suite_files = self.project.suite_files[name]
        selected = {path for path in suite_files if path in importers}
        import_reason = self._import_reason(name, importers)
        reasons = [import_reason] if import_reason else []

        for reason_key, modules in self._indirect_dependents(name, paths).items():
            their_importers = self.graph.importers(modules)
            added = [path for path in suite_files if path in their_importers and path not in selected]
            if added:
                selected.update(added)
                reasons.append(Message(reason_key, paths=NameList(added, limit=1)))

        reason = Clauses(reasons) if reasons else self._reason_to_leave_out(paths)
        if len(selected) == len(suite_files):
            return SuiteChoice(name, reason)
        return SuiteChoice(name, reason, files=tuple(sorted(selected)))

    def _indirect_dependents(self, name: str, paths: Sequence[str]) -> dict[str, Collection[str]]:
        """Return the modules that can depend on the change without importing it, by the key of the reason."""
        dependents: dict[str, Collection[str]] = {}
        source_changed = any(not self.project.is_test(path) for path in paths)
        if source_changed and not self.policy.suites[name].paths:  # `paths` says what its subprocesses depend on
            dependents["reason.launches"] = self.graph.program_starters
        if paths and self.adds_or_deletes_files:
            dependents["reason.lists"] = self.graph.folder_listers
        return dependents

    def _reason_to_run_whole(self, name: str, paths: Sequence[str]) -> Message | None:
        trigger_reason = self._triggers[name].reason()
        if trigger_reason:
            return trigger_reason
        unlinked = [path for path in paths if path not in self._linked_paths]
        return Message("reason.unknown", paths=NameList(unlinked)) if unlinked else None

    def _import_reason(self, name: str, importers: Mapping[str, ImportChain]) -> Message | None:
        """Name the suite's test file that has the shortest chain of imports to the change, if there is one."""
        importing = [path for path in self.project.suite_files[name] if path in importers]
        if not importing:
            return None
        test = min(importing, key=lambda path: (importers[path].target_is_unparsed, importers[path].length))
        chain = importers[test]
        if chain.target_is_unparsed:
            return Message("reason.unparsed", path=chain.target)
        if chain.length == 0:
            return Message("reason.changed", test=test)
        if posixpath.basename(chain.target) == "conftest.py":
            return Message("reason.conftest", path=chain.target)
        key = "reason.imports" if chain.length == 1 else "reason.imports-through"
        return Message(key, test=test, path=chain.target, through=chain.first_import)

    def _deleted_test_reason(self, name: str) -> Message | None:
        targets = [TestId(target).path for target in self.project.suite_targets[name]] or [self.project.root]
        for path in self.changed_paths:
            if self._is_deleted_test(path) and any(is_within(path, target) for target in targets):
                return Message("reason.changed", test=path)
        return None

    def _reason_to_leave_out(self, considered_paths: Sequence[str]) -> Message:
        if considered_paths:
            return Message("reason.unaffected")
        if self._relevant_paths:
            return Message("reason.outside")
        return Message("reason.docs" if self.changed_paths else "reason.no-change")

    def _unassigned_tests(self) -> list[str]:
        # Collected files are ruled out first, so that a policy without `paths` seldom needs the import graph.
        changed_tests = [path for path in self.changed_paths if path in self.project.test_modules]
        uncollected = [path for path in changed_tests if path not in self.project.collected_files]
        return [path for path in uncollected if path not in self._linked_paths and path in self._relevant_paths]

    def _importers(self, paths: Sequence[str]) -> Mapping[str, ImportChain]:
        """Return the files that import one of `paths`, or import a module that may read one."""
        targets = list(paths)
        for path in paths:
            targets += self._modules_reading(path)
        return self.graph.importers(targets)

    def _modules_reading(self, path: str) -> list[str]:
        return [] if path.endswith(".py") else self.graph.modules_reading(path)

    def _is_deleted_test(self, path: str) -> bool:
        return path not in self.project.files and matches_file_pattern(path, self.project.test_patterns)

    @cached_property
    def _importers_of_change(self) -> Mapping[str, ImportChain]:
        return self._importers(self._relevant_paths)

    @cached_property
    def _relevant_paths(self) -> list[str]:
        """The changed paths, without those that the policy calls documentation and that no test seems to use."""
        docs = PathSet(self.policy.docs or (), self.project.root)
        relevant = []
        for path in self.changed_paths:
            if path not in docs or path in self._linked_paths or self._modules_reading(path):
                relevant.append(path)
        return relevant

    @cached_property
    def _linked_paths(self) -> set[str]:
        """The changed paths for which it is known which suites depend on them."""
        linked = {path for path in self.changed_paths if path in self.graph.imports or self._is_deleted_test(path)}
        for triggers in self._triggers.values():
            linked.update(triggers.matching_paths, triggers.settings, triggers.test_data)
        # A changed folder is a submodule or a symbolic link, and the import graph does not look inside those.
        return {path for path in linked if not (self.project.top / path).is_dir()}

    @cached_property
    def _triggers(self) -> dict[str, _Triggers]:
        return {name: self._find_triggers(name) for name in self.policy.suites}

    def _find_triggers(self, name: str) -> _Triggers:
        project = self.project
        suite_paths = PathSet(self.policy.suites[name].paths, project.root)
        folders_above_tests = {project.root, *parent_folders(project.root)}
        for path in project.suite_files[name]:
            folders_above_tests.update(parent_folders(path))
        test_folders = folders_above_tests & project.test_folders
        test_folders.update(target for target in project.suite_targets[name] if target != project.root)

        triggers = _Triggers()
        for path in self.changed_paths:
            if path in suite_paths:
                triggers.matching_paths.append(path)
            if matches_file_pattern(path, SETTINGS_FILES) and _folder_configured_by(path) in folders_above_tests:
                triggers.settings.append(path)
            is_test_data = not path.endswith(".py") and not test_folders.isdisjoint(parent_folders(path))
            if is_test_data and _folder_owning_data(path, project) in folders_above_tests:
                triggers.test_data.append(path)
        return triggers


def _folder_configured_by(settings_file: str) -> str:
    """Return the file's own folder, or for a file such as `requirements/dev.txt` the folder above."""
    return posixpath.dirname(settings_file).removesuffix("requirements").rstrip("/")


def _folder_owning_data(path: str, project: Project) -> str | None:
    """Return the nearest folder above a data file that has tests anywhere below it."""
    for folder in parent_folders(path):
        if folder in project.folders_with_tests:
            return folder
    return None
