"""A call of a method that only another class has.

A type checker sees this only where it can resolve every base class and none has `__getattr__`, as the layers of Paddle
and torch do.
"""

import ast
import re
from collections.abc import Callable, Iterator, Sequence

from checks.model.finding import Observation
from checks.rules.syntax import Function, Versions, bound, called, members

Search = Callable[[str], Sequence[ast.Module]]  # the project's modules in which a word occurs
_EMPTY_BASES = {"object", "ABC", "Generic", "Protocol"}
_MOST_RELATIVES = 50


def review_self_calls(changed: Sequence[Versions], search: Search) -> Iterator[Observation]:
    for each in changed:
        before = {node.name: _own(node) for node in _classes(each.old)}
        for owner in _classes(each.new):
            own = _own(owner)
            for name, line in _self_calls(owner):
                is_new = line in each.file.added or name in before.get(owner.name, ())
                if is_new and name not in own and (fault := _missing(owner, name, search)):
                    facts = {"name": name, "owner": owner.name, "sibling": fault[0]}
                    yield Observation("code-undefined", facts, "sibling", each.file.path, line, may_block=fault[1])


def _classes(tree: ast.Module) -> list[ast.ClassDef]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def _own(owner: ast.ClassDef) -> set[str]:
    return {name for node in members(owner.body) for name in bound(node)}


def _bases(owner: ast.ClassDef) -> set[str]:
    named = (called(base.value if isinstance(base, ast.Subscript) else base) for base in owner.bases)
    return {name.rpartition(".")[2] for name in named} - _EMPTY_BASES


def _self_calls(owner: ast.ClassDef) -> Iterator[tuple[str, int]]:
    for method in (node for node in members(owner.body) if isinstance(node, Function)):
        if not any(isinstance(node, ast.ClassDef) for node in ast.walk(method)):  # its `self` would be another
            calls = (node for node in ast.walk(method) if isinstance(node, ast.Call))
            yield from ((m[1], call.lineno) for call in calls if (m := re.fullmatch(r"self\.(\w+)", called(call))))


def _missing(owner: ast.ClassDef, name: str, search: Search) -> tuple[str, bool] | None:
    """A class that has the method, and whether it is certain that `owner` does not."""
    trees = search(name)
    for node in (node for tree in trees for node in ast.walk(tree)):
        stored = isinstance(node, ast.Attribute) and node.attr == name and isinstance(node.ctx, ast.Store)
        if stored or (isinstance(node, ast.Constant) and node.value == name):  # as `setattr` and `hasattr` take it
            return None
    ancestors, foreign = _ancestors(owner, search)
    descendants = _descendants(owner, search)
    family = [owner, *ancestors, *descendants, *(up for each in descendants for up in _ancestors(each, search)[0])]
    if len(family) > _MOST_RELATIVES or any(_own(each) & {name, "__getattr__", "__getattribute__"} for each in family):
        return None
    having = [each for tree in trees for each in _classes(tree) if name in _own(each)]
    # What lies outside the project may have any public method, and any that a class here overrides.
    if not having or (foreign and not name.startswith("_")) or owner.name.endswith("Mixin"):
        return None
    nearest = max(having, key=lambda each: bool(_bases(each) & _bases(owner)))
    return nearest.name, not foreign and not owner.decorator_list and not owner.keywords


def _ancestors(owner: ast.ClassDef, search: Search) -> tuple[list[ast.ClassDef], bool]:
    """Classes are matched by name alone, so there may be too many. Also whether any lies outside the project."""
    found: list[ast.ClassDef] = []
    seen, queue, foreign = set[str](), list(_bases(owner)), False
    while queue and len(found) <= _MOST_RELATIVES:
        if (base := queue.pop()) not in seen:
            seen.add(base)
            named = [each for tree in search(base) for each in _classes(tree) if each.name == base] if base else []
            foreign = foreign or not named or base == owner.name
            found += named
            queue += [name for each in named for name in _bases(each)]
    return found, foreign


def _descendants(owner: ast.ClassDef, search: Search) -> list[ast.ClassDef]:
    found, queue = dict[str, ast.ClassDef](), [owner.name]
    while queue and len(found) <= _MOST_RELATIVES:
        base = queue.pop()
        children = (each for tree in search(base) for each in _classes(tree) if base in _bases(each))
        fresh = {each.name: each for each in children if each.name not in found}
        found |= fresh
        queue += fresh
    return list(found.values())
