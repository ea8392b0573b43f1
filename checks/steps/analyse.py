"""The `analyse` step: what the change breaks or hides, as far as can be seen without running it."""

import ast
import builtins
import re
from collections.abc import Iterable, Iterator
from functools import cache

from checks.model.finding import Observation
from checks.model.paths import relative, within
from checks.model.project import is_named_like
from checks.rules.code.api import removed_names, review_api
from checks.rules.code.fallbacks import review_fallbacks
from checks.rules.code.siblings import review_self_calls
from checks.rules.code.symbols import named_symbols, review_symbols
from checks.rules.code.weakening import review_tests
from checks.rules.syntax import Versions, parsed
from checks.sources.markdown import parse
from checks.steps.draft import Draft
from checks.steps.measure import source_files
from checks.steps.work import Work

_MOST_FILES = 500
_MOST_OF_A_RULE = 20


def analyse(draft: Draft, work: Work, by_tools: Iterable[Observation]) -> None:
    """Our own rules only read, so a trusted job can apply them. What the tools found, it has to be told."""
    draft.steps.append("analyse")
    try:
        own = list(_own_rules(work))
    except RecursionError:
        own = [Observation("code-unanalysed", case="deep")]
    taken = {(seen.path, seen.line) for seen in own if seen.rule == "code-undefined"}
    draft.observations += own + [seen for seen in by_tools if (seen.path, seen.line) not in taken]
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

    def module_of(path: str) -> str | None:
        at_root = path.rpartition("/")[0] in project.source_roots and project.source_roots != (project.root,)
        return project.in_package(path) or (path.rpartition("/")[2][:-3] if at_root else None)

    for found in (
        review_self_calls(sources, search, packages),
        review_fallbacks(sources),
        review_tests(tests, removed_names([each for each in sources if each not in tests])),
        review_api([each for each in sources if each not in tests], module_of),
    ):
        yield from list(found)[:_MOST_OF_A_RULE]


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
