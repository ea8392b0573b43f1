"""Applies the rules that need no external tool. They only read files, so the bot can apply them too."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from checks.context import RunContext
from checks.core.change import ChangedFile
from checks.core.observation import Observation
from checks.core.paths import is_within, relative_path
from checks.python.project import Project, matches_file_pattern
from checks.python.syntax import ModuleChange, parse_module
from checks.steps.analyse.class_index import ClassIndex
from checks.steps.analyse.fallbacks import find_new_fallbacks
from checks.steps.analyse.missing_methods import find_missing_methods
from checks.steps.analyse.weakened_tests import find_weakened_tests, removed_definitions

_MAX_FILES = 500


def apply_builtin_rules(context: RunContext) -> Iterator[Observation]:
    """Parse both versions of each changed Python file, and yield the observations of every built-in rule."""
    project = context.project
    files = [file for file in context.change.files if _is_python_in_project(file, project)]
    changes = []
    for file in files[:_MAX_FILES]:
        old_tree = parse_module(context.old_source(file))
        new_tree = parse_module("" if file.status == "deleted" else project.source(file.path))
        if new_tree is None:
            yield Observation("code-unanalysed", case="syntax", path=file.path)
        elif old_tree is not None:
            changes.append(ModuleChange(file, old_tree, new_tree))
    if len(files) > _MAX_FILES:
        yield Observation("code-unanalysed", {"count": len(files) - _MAX_FILES}, "many")

    source_paths = set(context.source_files(change.file.path for change in changes))
    source_changes = [change for change in changes if change.file.path in source_paths]
    test_changes = [change for change in changes if _is_or_was_test(change.file, project)]
    # A deleted test file is no longer known as a test, so it is among `source_changes`.
    library_changes = [change for change in source_changes if not _is_or_was_test(change.file, project)]

    classes = _build_class_index(context)
    yield from find_missing_methods(source_changes, classes)
    yield from find_new_fallbacks(source_changes)
    yield from find_weakened_tests(test_changes, removed_definitions(library_changes))
    yield from _find_api_breaks(library_changes, classes, context)


def _is_python_in_project(file: ChangedFile, project: Project) -> bool:
    return file.path.endswith(".py") and is_within(file.path, project.root) and file.path not in project.docs


def _is_or_was_test(file: ChangedFile, project: Project) -> bool:
    if project.is_test(file.path):
        return True
    return file.status == "deleted" and matches_file_pattern(file.path, project.test_patterns)


def _build_class_index(context: RunContext) -> ClassIndex:
    project = context.project

    @cache
    def parse(path: str) -> ast.Module | None:
        return parse_module(project.source(path))

    @cache
    def modules_containing(word: str) -> list[ast.Module]:
        trees = []
        for path in context.repository.files_containing(word):
            tree = parse(path) if path.endswith(".py") and path in project.files else None
            if tree is not None:
                trees.append(tree)
        return trees

    return ClassIndex(modules_containing, _top_level_import_names(project))


def _top_level_import_names(project: Project) -> set[str]:
    """Return the names of the packages and modules that lie directly in the project's source roots."""
    names = set()
    for path in project.files:
        if not path.endswith(".py"):
            continue
        for root in project.source_roots:
            if is_within(path, root):
                first_component = relative_path(path, root).partition("/")[0]
                names.add(first_component.partition(".")[0])
    return names


def _find_api_breaks(
    changes: Sequence[ModuleChange], classes: ClassIndex, context: RunContext
) -> Iterator[Observation]:
    if all(change.file.status == "added" for change in changes):
        return
    # This imports griffe, which takes time that a change without an edited module does not need to spend.
    from checks.steps.analyse.api_breaks import find_api_breaks

    old_module_name = partial(_importable_name, _project_at_base(context))
    new_module_name = partial(_importable_name, context.project)
    yield from find_api_breaks(changes, old_module_name, new_module_name, classes)


def _project_at_base(context: RunContext) -> Project:
    """Return the project with the files that it had at the merge base, which decide what its packages were."""
    files = context.change.files
    created = {file.path for file in files if file.status in ("added", "renamed")}
    existed = {file.old_path or file.path for file in files if file.status != "added"}
    return replace(context.project, files=(context.project.files - created) | existed)


def _importable_name(project: Project, path: str) -> str | None:
    """Return the name by which other projects import a file, or None for a script."""
    name_in_package = project.module_name(path)
    if name_in_package:
        return name_in_package
    # A lone file is importable in a folder such as `src/`. At the top of the project it is usually a script.
    folder, _, file_name = path.rpartition("/")
    has_source_folder = project.source_roots != (project.root,)
    if has_source_folder and folder in project.source_roots:
        return file_name.removesuffix(".py")
    return None
