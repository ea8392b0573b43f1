"""Compares a tool's diagnostics on the head and on the base, and turns the new ones into observations."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from checks.core.change import Change
from checks.core.observation import Observation
from checks.steps.analyse.diagnostic import RUFF, TY, Diagnostic
from checks.steps.analyse.moved_lines import moved_lines

_MatchKey = Callable[[Diagnostic], Hashable]

_UNDEFINED_NAME_CODES = {"F821", "undefined-name"}  # the ID and the name of the same ruff rule
_CODE_UNDEFINED_CODES = _UNDEFINED_NAME_CODES | {"invalid-syntax"}
_UNRESOLVED_CODES = _UNDEFINED_NAME_CODES | {"unresolved-attribute", "unresolved-import"}

# The ways to recognise a diagnostic of the base in the head, from the strictest to the loosest.
_MATCH_KEYS: Sequence[_MatchKey] = (
    # Only the line number changed.
    lambda found: (found.code, found.path, found.line_text, found.message),
    # The message changed.
    lambda found: (found.code, found.path, found.line_text),
    # The line moved to another file.
    lambda found: (found.code, found.line_text, found.message),
    # The line was edited. A message may contain line numbers, so digits are ignored.
    lambda found: (found.code, found.path, re.sub(r"\d+", "", found.message)),
    # The line moved, and ty's message names the class or the module that the line is in.
    lambda found: (found.code, found.line_text, None if found.tool == TY else found.message),
)


def find_new_diagnostics(head: Sequence[Diagnostic], base: Sequence[Diagnostic], change: Change) -> list[Diagnostic]:
    """Return the head's diagnostics that the base did not have, sorted by location.

    Each diagnostic of the base cancels one of the head, even if its line was moved or edited.
    """
    new_paths = {file.old_path: file.path for file in change.files if file.old_path}
    old = [replace(found, path=new_paths.get(found.path, found.path)) for found in base]
    old_contents = {(found.code, found.line_text, found.message) for found in old}

    # If the tool already could not resolve a name in a file, the file gets that name in a way that the tool cannot
    # follow. Another use of the name is not a new mistake.
    already_unresolved = {(found.path, found.message) for found in old if found.code in _UNRESOLVED_CODES}
    new = [found for found in head if (found.path, found.message) not in already_unresolved]

    # Diagnostics on unchanged lines are matched first, so that of two equal ones, that on an added line is left over.
    added_lines = {file.path: file.added_lines for file in change.files}
    new.sort(key=lambda found: found.line in added_lines.get(found.path, ()))
    for key in _MATCH_KEYS:
        unmatched_old = _subtract(old, new, key)
        new = _subtract(new, old, key)
        old = unmatched_old
    if not new:
        return []

    # Code may be moved to more places than it came from, which leaves copies of its diagnostics unmatched.
    moved = moved_lines(change.files)
    introduced = []
    for found in new:
        was_moved = (found.path, found.line) in moved and (found.code, found.line_text, found.message) in old_contents
        if not was_moved:
            introduced.append(found)
    return sorted(introduced, key=lambda found: (found.path, found.line))


def _subtract(diagnostics: list[Diagnostic], others: list[Diagnostic], key: _MatchKey) -> list[Diagnostic]:
    """Return `diagnostics` after each of `others` has cancelled the first one that has the same key."""
    available = Counter(key(other) for other in others)
    remaining = []
    for diagnostic in diagnostics:
        diagnostic_key = key(diagnostic)
        if available[diagnostic_key] > 0:
            available[diagnostic_key] -= 1
        else:
            remaining.append(diagnostic)
    return remaining


def report_diagnostics(diagnostics: Sequence[Diagnostic], is_test: Callable[[str], bool]) -> Iterator[Observation]:
    """Yield an observation for each diagnostic, starting with undefined names and syntax errors."""
    for diagnostic in sorted(diagnostics, key=lambda found: found.code not in _CODE_UNDEFINED_CODES):
        rule = _rule_of(diagnostic)
        # A test may contain broken code on purpose. If it is a mistake, the test fails and is reported anyway.
        may_be_deliberate = rule == "code-undefined" and is_test(diagnostic.path)
        facts = {"tool": diagnostic.tool, "code": diagnostic.code, "message": diagnostic.message.rstrip(".")}
        yield Observation(rule, facts, path=diagnostic.path, line=diagnostic.line, may_block=not may_be_deliberate)


def _rule_of(diagnostic: Diagnostic) -> str:
    if diagnostic.tool == RUFF and diagnostic.code in _CODE_UNDEFINED_CODES:
        return "code-undefined"
    if diagnostic.tool == TY:
        return "code-type"
    return "code-lint"
