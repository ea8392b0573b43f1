"""Which of the tools' diagnostics a change introduced, and what each is worth."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from checks.core.change import Change
from checks.core.observation import Observation
from checks.steps.analyse.diagnostic import Diagnostic
from checks.steps.analyse.moved_lines import moved_lines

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
# Triton's `kernel[grid](...)` takes these options, which the kernel's own signature does not list.
_LAUNCH_OPTION = re.compile(r"Argument `(?:num_warps|num_stages|num_ctas|maxnreg)` does not match any known parameter$")
_CALLEE = re.compile(r"\b(?:function|method|class) `([^`]+)`")


def callee_named_in(message: str) -> str | None:
    """Return the function or the `Class.method` whose call a message of the type checker is about."""
    match = _CALLEE.search(message)
    return match[1] if match else None


def without_stub_errors(
    head: Sequence[Diagnostic], base: Sequence[Diagnostic], is_in_project: Callable[[str], bool]
) -> list[Diagnostic]:
    """Drop the wrong calls of a library's method if the base has wrong calls of it too.

    Code that is in use does not call a method wrongly for long, so the library's type stubs must be at fault.
    """
    callees = {callee_named_in(each.message) for each in base if each.tool == TYPES}
    methods = [callee for callee in callees if callee and "." in callee]
    badly_typed = {method for method in methods if not is_in_project(method.partition(".")[0])}
    return [each for each in head if callee_named_in(each.message) not in badly_typed]


def is_fault(found: Diagnostic) -> bool:
    return found.code in _FAULTS and not _MAYBE.search(found.message) and not _LAUNCH_OPTION.match(found.message)


def introduced(head: Sequence[Diagnostic], base: Sequence[Diagnostic], change: Change) -> list[Diagnostic]:
    """Each of the base's accounts for one of the head's, though its line may have moved or been edited."""
    renamed = {file.old_path: file.path for file in change.files if file.old_path}
    added = {file.path: file.added_lines for file in change.files}
    old = [replace(each, path=renamed.get(each.path, each.path)) for each in base]
    blind = {(each.path, each.message) for each in old if each.code in _BLIND_SPOTS}
    new = [each for each in head if (each.path, each.message) not in blind]
    new.sort(key=lambda each: each.line in added.get(each.path, ()))  # of equals, the one on a new line is the new one
    old_faults = {(each.code, each.text, each.message) for each in old}
    keys: Sequence[Callable[[Diagnostic], object]] = (
        lambda each: (each.code, each.path, each.text, each.message),
        lambda each: (each.code, each.path, each.text),
        lambda each: (each.code, each.text, each.message),
        lambda each: (each.code, each.path, re.sub(r"\d+", "", each.message)),
        # The type checker's message may name the class or the module that the line has left.
        lambda each: (each.code, each.text, None if each.tool == TYPES else each.message),
    )
    for key in keys:
        common = Counter(map(key, old)) & Counter(map(key, new))
        old, new = (_without(common.copy(), key, side) for side in (old, new))
    moved = moved_lines(change.files) if new else set()

    def was_moved(each: Diagnostic) -> bool:
        """Faulty code may be moved to more places than it came from."""
        return (each.path, each.line) in moved and (each.code, each.text, each.message) in old_faults

    new = [each for each in new if not was_moved(each)]
    return sorted(new, key=lambda each: (each.path, each.line))


def _without(spent: Counter[object], key: Callable[[Diagnostic], object], all_: list[Diagnostic]) -> list[Diagnostic]:
    left = []
    for each in all_:
        spent[key(each)] -= 1
        left += [each] if spent[key(each)] < 0 else []
    return left


def review_diagnostics(found: Sequence[Diagnostic], is_test: Callable[[str], bool]) -> Iterator[Observation]:
    """A test may hold broken code on purpose, and fails by itself where that is not meant."""
    for each in sorted(found, key=lambda each: each.code not in _UNDEFINED):
        undefined = each.tool == RUFF and each.code in _UNDEFINED
        rule = "code-undefined" if undefined else "code-type" if each.tool == TYPES else "code-lint"
        facts = {"tool": each.tool, "code": each.code, "message": each.message.rstrip(".")}
        yield Observation(rule, facts, path=each.path, line=each.line, may_block=not (undefined and is_test(each.path)))
