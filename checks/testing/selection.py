"""Decides which suites a change puts at risk, and says why. Whatever is in doubt runs."""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from checks.model.change import Change
from checks.model.paths import PathSet, parents
from checks.model.policy import Policy
from checks.model.project import Project, is_named_like
from checks.model.words import Words
from checks.testing.imports import ImportGraph

# These decide what is installed or how pytest behaves, for everything in and below their folder.
SETTINGS = (
    *("pyproject.toml", "setup.py", "setup.cfg", "tox.ini", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
    *("checks.toml", ".coveragerc", ".python-version", "environment.y*ml", "Pipfile", "*.lock", "pylock*.toml"),
    *("*requirements*.txt", "*requirements*.in", "constraints*.txt", "requirements/*"),
)


@dataclass(frozen=True)
class Choice:
    name: str
    reason: str
    files: tuple[str, ...] | None = None  # None for the whole suite
    first: tuple[str, ...] = ()  # the tests or files that are likeliest to fail
    # From the map: the tests of `files` that need not run, the others of their files, and the files that need not.
    spared: frozenset[str] = frozenset()
    kept: tuple[str, ...] = ()
    excused: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    chosen: list[Choice]
    left_out: list[Choice]
    unassigned: Sequence[str] = ()  # changed test files that no suite runs
    triggered: Collection[str] = ()  # the suites that have to run whole


def plan_by_name(names: Sequence[str], policy: Policy, reason: str, say: Words) -> Plan:
    return Plan(
        [Choice(name, reason) for name in policy.suites if name in names],
        [Choice(name, say("reason.not-asked")) for name in policy.suites if name not in names],
    )


def plan_for(change: Change, project: Project, graph: ImportGraph, policy: Policy, say: Words) -> Plan:
    collected = {path for files in project.suite_files.values() for path in files}
    accounted = {path for path in change.paths if path in graph.imports or path in collected}
    whole: dict[str, str] = {}
    triggered = set()
    for name, suite in policy.suites.items():
        for reason, paths in _triggers(change, project, name, PathSet(suite.paths, project.root)).items():
            accounted.update(paths)
            if paths:
                whole.setdefault(name, say(f"reason.{reason}", paths=say.some(paths)))
                triggered |= {name} if reason != "data" else set()

    readers = {path: graph.readers(path) for path in change.paths if not path.endswith(".py")}
    prose = {path for path in change.paths if path not in accounted and path in project.docs and not readers.get(path)}
    accounted |= {p for p in change.paths if p not in project.files and is_named_like(p, project.test_patterns)}
    ours = [path for path in change.paths if path not in prose and (path in accounted or project.owns(path))]
    unknown = [path for path in ours if path not in accounted]

    reaching = graph.importers([*ours, *(reader for path in ours for reader in readers.get(path, ()))])
    source_changed = any(not project.is_test(path) for path in ours)
    launching = graph.importers(graph.launchers) if source_changed else {}
    plan = Plan([], [], [path for path in unknown if path in project.test_modules], triggered)
    for name, suite in policy.suites.items():
        files = project.suite_files[name]
        importing = sorted((path for path in files if path in reaching), key=lambda path: len(reaching[path]))
        # A suite that declares its paths has said what its programs depend on.
        blind = [path for path in files if path in launching and path not in reaching and not suite.paths]
        first = tuple(path for path in importing if not reaching[path])  # the tests that changed
        if name in whole or unknown:
            reason = whole.get(name) or say("reason.unknown", paths=say.some(unknown))
            plan.chosen.append(Choice(name, reason, first=first))
        elif importing or blind:
            reasons = [_import_reason(importing[0], reaching[importing[0]], say)] if importing else []
            reasons += [say("reason.launches", paths=say.some(blind, 1))] if blind else []
            selected = tuple(sorted(importing + blind))
            reason = say("list.clauses").join(reasons)
            plan.chosen.append(Choice(name, reason, selected if len(selected) < len(files) else None, first))
        elif ours:
            plan.left_out.append(Choice(name, say("reason.unaffected")))
        else:
            why = "outside" if prose < set(change.paths) else "docs" if prose else "no-change"
            plan.left_out.append(Choice(name, say(f"reason.{why}")))
    return plan


def _triggers(change: Change, project: Project, name: str, declared: PathSet) -> dict[str, list[str]]:
    """The changed paths that make a suite run whole, by the key of their reason."""
    files = set(project.suite_files[name])
    folders = {folder for path in files for folder in parents(path)} | {project.root, *parents(project.root)}
    test_folders = folders & project.test_folders | set(project.suite_targets[name]) - {project.root}
    return {
        "paths": [path for path in change.paths if path in declared],
        "settings": [
            path
            for path in change.paths
            if is_named_like(path, SETTINGS)
            and posixpath.dirname(path).removesuffix("requirements").rstrip("/") in folders
        ],
        "data": [
            path
            for path in change.paths
            if not path.endswith(".py")
            and path not in files
            and _nearest_tests(path, project) in folders
            and not test_folders.isdisjoint(parents(path))
        ],
    }


def _nearest_tests(path: str, project: Project) -> str | None:
    """Test data belongs to the nearest folder above it that has tests anywhere below."""
    return next((folder for folder in parents(path) if folder in project.folders_with_tests), None)


def _import_reason(test: str, way: tuple[str, ...], say: Words) -> str:
    if not way:
        return say("reason.changed", test=test)
    if posixpath.basename(way[-1]) == "conftest.py":
        return say("reason.conftest", path=way[-1])
    return say("reason.imports" if len(way) == 1 else "reason.imports-through", test=test, path=way[-1], through=way[0])
