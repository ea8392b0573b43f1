"""Decides which suites run, and with `--at-risk` which of their files. Whatever is in doubt runs."""

import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from checks.core.messages import Clauses, Message, NameList, Phrase
from checks.core.paths import PathSet, is_within, parent_folders
from checks.core.policy import POLICY_FILE, Policy
from checks.core.test_id import TestId
from checks.python.imports import ImportGraph
from checks.python.project import PYTEST_SETTINGS_FILES, Project, matches_file_pattern

# These files decide which packages are installed.
DEPENDENCY_FILES = (
    *("pyproject.toml", "setup.py", "setup.cfg", ".python-version", "environment.y*ml", "Pipfile", "*.lock"),
    *("pylock*.toml", "*requirements*.txt", "*requirements*.in", "constraints*.txt", "requirements/*"),
)
# These files decide what is installed or how pytest behaves, for everything in and below their folder.
SETTINGS_FILES = (
    *DEPENDENCY_FILES,
    *PYTEST_SETTINGS_FILES,
    POLICY_FILE,
    ".coveragerc",
)


@dataclass(frozen=True)
class SuiteChoice:
    """A suite, with the reason why it runs or is left out. Only the at-risk selection fills the other fields."""

    name: str
    reason: Phrase
    files: tuple[str, ...] | None = None  # None for the whole suite
    deselected: frozenset[str] = frozenset()  # the test functions in `files` that do not run
    selected: tuple[str, ...] = ()  # the test functions that do run, in files that also have spared ones
    excused: tuple[str, ...] = ()  # files that import the change, although none of their tests reached it


@dataclass(frozen=True)
class SuitePlan:
    selected: list[SuiteChoice]
    left_out: list[SuiteChoice]
    unassigned: Sequence[str] = ()  # changed test files that no suite runs
    triggered: Collection[str] = ()  # the suites that run whole even with `--at-risk`


def plan_by_name(names: Sequence[str], policy: Policy, reason: Message) -> SuitePlan:
    return SuitePlan(
        [SuiteChoice(name, reason) for name in policy.suites if name in names],
        [SuiteChoice(name, Message("reason.not-asked")) for name in policy.suites if name not in names],
    )


@dataclass(frozen=True)
class SuiteSelector:
    """Works out which suites and test files a change can affect."""

    changed: Sequence[str]  # under every name by which the tests can reach a changed file
    adds_or_deletes: bool  # whether the listing of some folder changed
    project: Project
    graph: ImportGraph
    policy: Policy

    def whole_suites(self) -> SuitePlan:
        """Returns the default plan, which leaves a suite out only if it has `paths` and the change cannot affect it."""
        importers = self._importers(self._relevant)
        chosen, left_out = [], []
        for name, suite in self.policy.suites.items():
            reason = self._reason_to_run_whole(name, self._relevant) or self._import_reason(name, importers)
            deleted_tests = self._deleted_tests(name)
            if not suite.paths:
                chosen.append(SuiteChoice(name, Message("reason.always")))
            elif reason:
                chosen.append(SuiteChoice(name, reason))
            elif deleted_tests:
                chosen.append(SuiteChoice(name, Message("reason.changed", test=deleted_tests[0])))
            else:
                left_out.append(SuiteChoice(name, self._reason_to_skip(self._relevant)))
        unassigned = [path for path in self._unaccounted(self._relevant) if path in self.project.test_modules]
        return SuitePlan(chosen, left_out, unassigned)

    def files_at_risk(self) -> SuitePlan:
        """Returns the default plan, with each suite narrowed to the test files that can reach the change."""
        plan = self.whole_suites()
        paths = [path for path in self._relevant if path in self._accounted or self.project.contains(path)]
        importers = self._importers(paths)
        chosen, left_out = [], list(plan.left_out)
        for suite in plan.selected:
            choice = self._narrowed(suite.name, paths, importers)
            if choice.files == () and self.policy.suites[suite.name].hardware:
                left_out.append(choice)  # no GPU is taken just to count the tests that do not run
            else:
                chosen.append(choice)
        triggered = [name for name, found in self._triggers.items() if found["paths"] or found["settings"]]
        return replace(plan, selected=chosen, left_out=left_out, triggered=triggered)

    def _narrowed(self, name: str, paths: Sequence[str], importers: Mapping[str, tuple[str, ...]]) -> SuiteChoice:
        if reason_to_run_whole := self._reason_to_run_whole(name, paths):
            return SuiteChoice(name, reason_to_run_whole)
        files = self.project.suite_files[name]
        selected = {path for path in files if path in importers}
        import_reason = self._import_reason(name, importers)
        reasons = [import_reason] if import_reason else []

        # These files can depend on the change without importing it.
        indirect: dict[str, Collection[str]] = {}
        source_changed = any(not self.project.is_test(path) for path in paths)
        if source_changed and not self.policy.suites[name].paths:  # `paths` says what its subprocesses depend on
            indirect["launches"] = self.graph.launchers
        if paths and self.adds_or_deletes:
            indirect["lists"] = self.graph.folder_listers
        for key, modules in indirect.items():
            reaching = self.graph.importers(modules)
            if more := [path for path in files if path in reaching and path not in selected]:
                selected.update(more)
                reasons.append(Message(f"reason.{key}", paths=NameList(more, 1)))

        reason = Clauses(reasons) if reasons else self._reason_to_skip(paths)
        return SuiteChoice(name, reason, tuple(sorted(selected)) if len(selected) < len(files) else None)

    def _reason_to_run_whole(self, name: str, paths: Sequence[str]) -> Message | None:
        for key, found in self._triggers[name].items():
            if found:
                return Message(f"reason.{key}", paths=NameList(found))
        if unaccounted := self._unaccounted(paths):
            return Message("reason.unknown", paths=NameList(unaccounted))
        return None

    def _import_reason(self, name: str, importers: Mapping[str, tuple[str, ...]]) -> Message | None:
        """Names the suite's test file that has the shortest chain of imports to the change, if there is one."""
        importing = [path for path in self.project.suite_files[name] if path in importers]
        if not importing:
            return None
        test = min(importing, key=lambda path: len(importers[path]))
        chain = importers[test]
        if not chain:
            return Message("reason.changed", test=test)
        if posixpath.basename(chain[-1]) == "conftest.py":
            return Message("reason.conftest", path=chain[-1])
        key = "reason.imports" if len(chain) == 1 else "reason.imports-through"
        return Message(key, test=test, path=chain[-1], through=chain[0])

    def _reason_to_skip(self, considered: Sequence[str]) -> Message:
        if considered:
            return Message("reason.unaffected")
        if self._relevant:
            return Message("reason.outside")
        return Message("reason.docs" if self.changed else "reason.no-change")

    def _importers(self, paths: Sequence[str]) -> Mapping[str, tuple[str, ...]]:
        readers = [reader for path in paths for reader in self._readers(path)]
        return self.graph.importers([*paths, *readers])

    def _readers(self, path: str) -> list[str]:
        return [] if path.endswith(".py") else self.graph.modules_reading(path)

    def _unaccounted(self, paths: Sequence[str]) -> list[str]:
        return [path for path in paths if path not in self._accounted]

    def _deleted_tests(self, name: str) -> list[str]:
        places = [TestId(target).path for target in self.project.suite_targets[name]] or [self.project.root]
        deleted = filter(self._is_deleted_test, self.changed)
        return [path for path in deleted if any(is_within(path, place) for place in places)]

    def _is_deleted_test(self, path: str) -> bool:
        return path not in self.project.files and matches_file_pattern(path, self.project.test_patterns)

    @cached_property
    def _relevant(self) -> list[str]:
        """The changed paths, without those that the policy calls documentation and that no test seems to use."""
        docs = PathSet(self.policy.docs or (), self.project.root)
        return [path for path in self.changed if path not in docs or path in self._accounted or self._readers(path)]

    @cached_property
    def _accounted(self) -> set[str]:
        """The changed paths for which it is known which suites depend on them."""
        accounted = {path for path in self.changed if path in self.graph.imports or self._is_deleted_test(path)}
        for triggers in self._triggers.values():
            accounted.update(*triggers.values())
        # A changed folder is a submodule or a symbolic link, and the import graph does not look inside those.
        return {path for path in accounted if not (self.project.top / path).is_dir()}

    @cached_property
    def _triggers(self) -> dict[str, dict[str, list[str]]]:
        """For each suite, the changed paths that make it run whole, by the key of the sentence that says why."""
        return {name: self._triggers_of(name) for name in self.policy.suites}

    def _triggers_of(self, name: str) -> dict[str, list[str]]:
        project = self.project
        declared = PathSet(self.policy.suites[name].paths, project.root)
        folders = {project.root, *parent_folders(project.root)}
        for path in project.suite_files[name]:
            folders.update(parent_folders(path))
        test_folders = (folders & project.test_folders) | (set(project.suite_targets[name]) - {project.root})

        triggers: dict[str, list[str]] = {"paths": [], "settings": [], "data": []}
        for path in self.changed:
            if path in declared:
                triggers["paths"].append(path)
            governed_folder = posixpath.dirname(path).removesuffix("requirements").rstrip("/")
            if matches_file_pattern(path, SETTINGS_FILES) and governed_folder in folders:
                triggers["settings"].append(path)
            is_data = not path.endswith(".py") and not test_folders.isdisjoint(parent_folders(path))
            if is_data and _nearest_tests(path, project) in folders:
                triggers["data"].append(path)
        return triggers


def _nearest_tests(path: str, project: Project) -> str | None:
    """Test data belongs to the nearest folder above it that has tests anywhere below."""
    return next((folder for folder in parent_folders(path) if folder in project.folders_with_tests), None)
