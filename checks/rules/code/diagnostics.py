"""Which of the tools' diagnostics a change introduced, and what each is worth."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from checks.model.change import Change
from checks.model.diagnostic import Diagnostic
from checks.model.finding import Observation

RUFF, TYPES = "ruff", "ty"
_UNDEFINED = {"F821", "undefined-name", "invalid-syntax"}
# If a file already had one of these, it gets its names in a way that the tool cannot see.
_BLIND_SPOTS = {*_UNDEFINED, "unresolved-attribute", "unresolved-import"} - {"invalid-syntax"}
# For a project that has not chosen the type checker itself: what would raise if it ran, whatever the annotations say.
_FAULTS = {
    *("unresolved-attribute", "unresolved-import", "missing-argument", "unknown-argument", "call-non-callable"),
    *("too-many-positional-arguments", "parameter-already-assigned", "positional-only-parameter-as-kwarg"),
}
_MAYBE = re.compile(r" in union |\| None|Cannot resolve imported module|of type `(?:object|None|\(.*|def .*)`")
_MOST_SHOWN = 30


def is_fault(found: Diagnostic) -> bool:
    return found.code in _FAULTS and not _MAYBE.search(found.message)


def introduced(head: Sequence[Diagnostic], base: Sequence[Diagnostic], change: Change) -> list[Diagnostic]:
    """Each of the base's accounts for one of the head's, though its line may have moved or been edited."""
    renamed = {file.old_path: file.path for file in change.files if file.old_path}
    added = {file.path: file.added for file in change.files}
    old = [replace(each, path=renamed.get(each.path, each.path)) for each in base]
    blind = {(each.path, each.message) for each in old if each.code in _BLIND_SPOTS}
    new = [each for each in head if (each.path, each.message) not in blind]
    new.sort(key=lambda each: each.line in added.get(each.path, ()))  # of equals, the one on a new line is the new one
    keys: Sequence[Callable[[Diagnostic], object]] = (
        lambda each: (each.code, each.path, each.text, each.message),
        lambda each: (each.code, each.path, each.text),
        lambda each: (each.code, each.text, each.message),
        lambda each: (each.code, each.path, re.sub(r"\d+", "", each.message)),
    )
    for key in keys:
        common = Counter(map(key, old)) & Counter(map(key, new))
        old, new = (_without(common.copy(), key, side) for side in (old, new))
    return sorted(new, key=lambda each: (each.path, each.line))


def _without(spent: Counter[object], key: Callable[[Diagnostic], object], all_: list[Diagnostic]) -> list[Diagnostic]:
    left = []
    for each in all_:
        spent[key(each)] -= 1
        left += [each] if spent[key(each)] < 0 else []
    return left


def review_diagnostics(found: Sequence[Diagnostic], is_test: Callable[[str], bool]) -> Iterator[Observation]:
    """A test may hold broken code on purpose, and fails by itself where that is not meant."""
    for each in sorted(found, key=lambda each: each.code not in _UNDEFINED)[:_MOST_SHOWN]:
        undefined = each.tool == RUFF and each.code in _UNDEFINED
        rule = "code-undefined" if undefined else "code-type" if each.tool == TYPES else "code-lint"
        facts = {"tool": each.tool, "code": each.code, "message": each.message.rstrip(".")}
        yield Observation(rule, facts, path=each.path, line=each.line, may_block=not (undefined and is_test(each.path)))
