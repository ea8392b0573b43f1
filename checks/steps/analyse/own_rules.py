"""Applies the rules for which there is no external tool. They only read files, so the bot can apply them too."""

import ast
import builtins
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from checks.context import RunContext
from checks.core.markdown_document import parse_markdown
from checks.core.observation import Observation
from checks.core.paths import is_within, relative_path
from checks.python.project import Project, matches_file_pattern
from checks.python.syntax import ModuleChange, parse_module
from checks.steps.analyse.api_breaks import removed_names, review_api
from checks.steps.analyse.description_symbols import named_symbols, review_symbols
from checks.steps.analyse.fallbacks import review_fallbacks
from checks.steps.analyse.missing_methods import ClassIndex, review_self_calls
from checks.steps.analyse.weakened_tests import review_tests

_MOST_FILES = 500


def review_code(context: RunContext) -> Iterator[Observation]:
    project = context.project
    python = [
        f
        for f in context.change.files
        if f.path.endswith(".py") and is_within(f.path, project.root) and f.path not in project.docs
    ]
    changed = []
    for file in python[:_MOST_FILES]:
        old, new = (
            parse_module(context.old_source(file)),
            parse_module("" if file.status == "deleted" else project.source(file.path)),
        )
        if old and new:
            changed.append(ModuleChange(file, old, new))
        elif not new:
            yield Observation("code-unanalysed", case="syntax", path=file.path)
    if python[_MOST_FILES:]:
        yield Observation("code-unanalysed", {"count": len(python) - _MOST_FILES}, "many")
    ours = set(context.source_files(each.file.path for each in changed))
    sources = [each for each in changed if each.file.path in ours]
    tests = [each for each in changed if project.is_test(each.file.path) or _was_tests(each, context)]
    tree = cache(lambda path: parse_module(project.source(path)))

    @cache
    def search(word: str) -> list[ast.Module]:
        paths = (
            path for path in context.repository.files_containing(word) if path.endswith(".py") and path in project.files
        )
        return list(filter(None, map(tree, paths)))

    inside = ((path, root) for path in project.files if path.endswith(".py") for root in project.source_roots)
    packages = {re.split("[/.]", relative_path(path, root))[0] for path, root in inside if is_within(path, root)}

    classes = ClassIndex(search, packages)
    modules = [each for each in sources if each not in tests]
    yield from review_self_calls(sources, classes)
    yield from review_fallbacks(sources)
    yield from review_tests(tests, removed_names(modules))
    yield from review_api(modules, partial(_module_of, _base_project(context)), partial(_module_of, project), classes)


def _base_project(context: RunContext) -> Project:
    """Return the project with the files that it had at the merge base, which decide what its packages were."""
    files = context.change.files
    created = {file.path for file in files if file.status in ("added", "renamed")}
    existed = {file.old_path or file.path for file in files if file.status != "added"}
    return replace(context.project, files=(context.project.files - created) | existed)


def _module_of(project: Project, path: str) -> str | None:
    """Return the name by which other projects import a file, or None for a script."""
    folder, _, name = path.rpartition("/")
    in_source_folder = folder in project.source_roots and project.source_roots != (project.root,)
    return project.module_name(path) or (name.removesuffix(".py") if in_source_folder else None)


def _was_tests(each: ModuleChange, context: RunContext) -> bool:
    return each.file.status == "deleted" and matches_file_pattern(each.file.path, context.project.test_patterns)


def review_description_symbols(body: str, context: RunContext) -> Iterator[Observation]:
    if not (
        names := {name: sure for name, sure in named_symbols(parse_markdown(body)).items() if name not in dir(builtins)}
    ):
        return
    files = context.change.files
    lines = (line for file in files for hunk in file.hunks for line in hunk.lines)  # these have what only the base had
    texts = (context.project.source(file.path) for file in files[:_MOST_FILES] if file.path.endswith(".py"))
    nearby = {word for text in (*lines, *texts, *context.change.paths) for word in re.findall(r"\w+", text)}
    absent = {
        name: sure
        for name, sure in names.items()
        if name not in nearby and not context.repository.files_containing(name)
    }
    yield from review_symbols(absent, nearby)
