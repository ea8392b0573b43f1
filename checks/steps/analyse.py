"""The `analyse` step: what the change breaks or hides, as far as can be seen without running it."""

import ast
import builtins
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

from checks.model.finding import Observation
from checks.model.paths import relative, within
from checks.model.project import Project, is_named_like
from checks.rules.code.api import removed_names, review_api
from checks.rules.code.fallbacks import review_fallbacks
from checks.rules.code.grouping import join_by_cause
from checks.rules.code.siblings import ClassIndex, review_self_calls
from checks.rules.code.symbols import named_symbols, review_symbols
from checks.rules.code.weakening import review_tests
from checks.rules.silence import silenced
from checks.rules.syntax import Versions, parsed
from checks.sources.markdown import parse
from checks.steps.draft import Draft
from checks.steps.measure import source_files
from checks.steps.work import Work

_MOST_FILES = 500
MAX_FINDINGS_OF_A_RULE = 30


def analyse(draft: Draft, work: Work, by_tools: Iterable[Observation]) -> None:
    """Our own rules only read, so a trusted job can apply them. What the tools found, it has to be told."""
    draft.steps.append("analyse")
    try:
        own = list(_own_rules(work))
    except RecursionError:
        own = [Observation("code-unanalysed", case="deep")]
    taken = {(seen.path, seen.line) for seen in own if seen.rule == "code-undefined"}
    found = own + [seen for seen in by_tools if (seen.path, seen.line) not in taken]
    # A comment silences only its own line, so silenced places must not be joined with the others.
    joined = join_by_cause(silenced(found, work.project.source), work.settings.say)
    shown: Counter[str] = Counter()
    for observation in sorted(joined, key=lambda each: not each.may_block):
        shown[observation.rule] += 1
        if shown[observation.rule] <= MAX_FINDINGS_OF_A_RULE:
            draft.observations.append(observation)
    draft.observations += _description(draft.pr.body or "", work)


def _own_rules(work: Work) -> Iterator[Observation]:
    project = work.project
    python = [
        f
        for f in work.change.files
        if f.path.endswith(".py") and within(f.path, project.root) and f.path not in project.docs
    ]
    changed = []
    for file in python[:_MOST_FILES]:
        old, new = parsed(work.old_source(file)), parsed("" if file.status == "deleted" else project.source(file.path))
        if old and new:
            changed.append(Versions(file, old, new))
        elif not new:
            yield Observation("code-unanalysed", case="syntax", path=file.path)
    if python[_MOST_FILES:]:
        yield Observation("code-unanalysed", {"count": len(python) - _MOST_FILES}, "many")
    ours = set(source_files(work, (each.file.path for each in changed)))
    sources = [each for each in changed if each.file.path in ours]
    tests = [each for each in changed if project.is_test(each.file.path) or _was_tests(each, work)]
    tree = cache(lambda path: parsed(project.source(path)))

    @cache
    def search(word: str) -> list[ast.Module]:
        paths = (path for path in work.repository.holding(word) if path.endswith(".py") and path in project.files)
        return list(filter(None, map(tree, paths)))

    inside = ((path, root) for path in project.files if path.endswith(".py") for root in project.source_roots)
    packages = {re.split("[/.]", relative(path, root))[0] for path, root in inside if within(path, root)}

    classes = ClassIndex(search, packages)
    modules = [each for each in sources if each not in tests]
    yield from review_self_calls(sources, classes)
    yield from review_fallbacks(sources)
    yield from review_tests(tests, removed_names(modules))
    yield from review_api(modules, partial(_module_of, _base_project(work)), partial(_module_of, project), classes)


def _base_project(work: Work) -> Project:
    """Return the project with the files that it had at the merge base, which decide what its packages were."""
    files = work.change.files
    created = {file.path for file in files if file.status in ("added", "renamed")}
    existed = {file.old_path or file.path for file in files if file.status != "added"}
    return replace(work.project, files=(work.project.files - created) | existed)


def _module_of(project: Project, path: str) -> str | None:
    """Return the name by which other projects import a file, or None for a script."""
    folder, _, name = path.rpartition("/")
    in_source_folder = folder in project.source_roots and project.source_roots != (project.root,)
    return project.in_package(path) or (name.removesuffix(".py") if in_source_folder else None)


def _was_tests(each: Versions, work: Work) -> bool:
    return each.file.status == "deleted" and is_named_like(each.file.path, work.project.test_patterns)


def _description(body: str, work: Work) -> Iterator[Observation]:
    if not (names := {name: sure for name, sure in named_symbols(parse(body)).items() if name not in dir(builtins)}):
        return
    files = work.change.files
    lines = (line for file in files for hunk in file.hunks for line in hunk.lines)  # these have what only the base had
    texts = (work.project.source(file.path) for file in files[:_MOST_FILES] if file.path.endswith(".py"))
    nearby = {word for text in (*lines, *texts, *work.change.paths) for word in re.findall(r"\w+", text)}
    absent = {name: sure for name, sure in names.items() if name not in nearby and not work.repository.holding(name)}
    yield from review_symbols(absent, nearby)
