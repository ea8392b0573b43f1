"""A call of a method that only another class has.

A type checker sees this only where it can resolve every base class and none has `__getattr__`, as the layers of Paddle
and torch do.
"""

import ast
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from checks.core.observation import Observation
from checks.python.syntax import FunctionNode, ModuleChange, dotted_name, member_statements, names_bound_by
from checks.steps.analyse.moved_lines import moved_lines

Search = Callable[[str], Sequence[ast.Module]]  # the project's modules in which a word occurs
_EMPTY_BASES = {"object", "ABC", "Generic", "Protocol"}
_MOST_RELATIVES = 50


@dataclass(frozen=True)
class _Class:
    node: ast.ClassDef
    own: frozenset[str]
    bases: frozenset[str]  # those of the project, by name alone
    foreign: bool  # it has others


def review_self_calls(changed: Sequence[ModuleChange], classes: "ClassIndex") -> Iterator[Observation]:
    old_classes = [old for each in changed for old in classes.of(each.old)]
    # A class that was moved with its bases and such a call has no new fault.
    old_calls = {(old.node.name, old.bases, name) for old in old_classes for name, _ in _self_calls(old.node)}
    moved = moved_lines(each.file for each in changed)
    for each in changed:
        old_methods = {(old.node.name, name) for old in classes.of(each.old) for name in old.own}
        for owner in classes.of(each.new):
            for name, line in _self_calls(owner.node):
                was_moved = (each.file.path, line) in moved and (owner.node.name, owner.bases, name) in old_calls
                is_new = (line in each.file.added_lines and not was_moved) or (owner.node.name, name) in old_methods
                if is_new and name not in owner.own and (fault := classes.missing(owner, name)):
                    facts = {"name": name, "owner": owner.node.name, "sibling": fault[0]}
                    yield Observation("code-undefined", facts, "sibling", each.file.path, line, may_block=fault[1])


def _self_calls(owner: ast.ClassDef) -> Iterator[tuple[str, int]]:
    for method in (node for node in member_statements(owner.body) if isinstance(node, FunctionNode)):
        if not any(isinstance(node, ast.ClassDef) for node in ast.walk(method)):  # its `self` would be another
            calls = (node for node in ast.walk(method) if isinstance(node, ast.Call))
            yield from ((m[1], call.lineno) for call in calls if (m := re.fullmatch(r"self\.(\w+)", dotted_name(call))))


class ClassIndex:
    """The project's classes, each module and each name looked up once.

    `packages` are the names by which an import of the project's own code may start.
    """

    def __init__(self, search: Search, packages: Collection[str]) -> None:
        self._search, self._packages = search, packages
        self.of, self._named, self._children = cache(self._read), cache(self._defining), cache(self._deriving)
        self._having, self._ancestors = cache(self._offering), cache(self._above)

    def inherits(self, tree: ast.Module, node: ast.ClassDef, name: str) -> bool:
        """Tell whether a base class in the project defines `name` for the class `node` of the module `tree`."""
        owner = next(each for each in self.of(tree) if each.node is node)
        return any(name in ancestor.own for ancestor in self._ancestors(owner) if ancestor.node.name != node.name)

    def missing(self, owner: _Class, name: str) -> tuple[str, bool] | None:
        """A class that has the method, and whether it is certain that `owner` does not."""
        ancestors = self._ancestors(owner)
        foreign = any(each.foreign or not all(map(self._named, each.bases)) for each in (owner, *ancestors))
        # What lies outside the project may have any public method.
        if _provide([owner, *ancestors], name) or (foreign and name[0] != "_") or owner.node.name.endswith("Mixin"):
            return None
        descendants = _closure(owner, lambda each: self._children(each.node.name))
        if _provide([*descendants, *(up for each in descendants for up in self._ancestors(each))], name):
            return None
        if not (having := self._having(name)):
            return None
        nearest = next((each for each in having if each.bases & owner.bases), having[0])
        return nearest.node.name, not (foreign or owner.node.decorator_list or owner.node.keywords)

    def _read(self, tree: ast.Module) -> list[_Class]:
        nodes = list(ast.walk(tree))
        ours = {node.name: node.name for node in nodes if isinstance(node, ast.ClassDef)}
        for node in nodes:
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                module = node.module or "" if isinstance(node, ast.ImportFrom) else alias.name
                if (isinstance(node, ast.ImportFrom) and node.level) or module.partition(".")[0] in self._packages:
                    ours[(alias.asname or alias.name).partition(".")[0]] = alias.name
        classes = []
        for node in (node for node in nodes if isinstance(node, ast.ClassDef)):
            paths = (
                dotted_name(base.value if isinstance(base, ast.Subscript) else base).split(".") for base in node.bases
            )
            bases = [path for path in paths if path[-1] not in _EMPTY_BASES]
            known = frozenset(path[-1] if path[1:] else ours[path[0]] for path in bases if path[0] in ours)
            own = frozenset(name for member in member_statements(node.body) for name in names_bound_by(member))
            classes.append(_Class(node, own, known, len(known) < len(bases) or node.name in known))
        return classes

    def _near(self, word: str) -> list[_Class]:
        return [each for tree in self._search(word) for each in self.of(tree)]

    def _defining(self, name: str) -> list[_Class]:
        return [each for each in self._near(name) if each.node.name == name]

    def _deriving(self, name: str) -> list[_Class]:
        return [each for each in self._near(name) if name in each.bases]

    def _above(self, owner: _Class) -> list[_Class]:
        return _closure(owner, lambda each: [base for name in each.bases for base in self._named(name)])

    def _offering(self, name: str) -> list[_Class]:
        """None, if anything may put it on an object at run time."""
        for node in (node for tree in self._search(name) for node in ast.walk(tree)):
            stored = isinstance(node, ast.Attribute) and node.attr == name and isinstance(node.ctx, ast.Store)
            if stored or (isinstance(node, ast.Constant) and node.value == name):  # as `setattr` and `hasattr` take it
                return []
        return [each for each in self._near(name) if name in each.own]


def _provide(family: Sequence[_Class], name: str) -> bool:
    """A family too large to have been read whole may."""
    return len(family) > _MOST_RELATIVES or any(each.own & {name, "__getattr__", "__getattribute__"} for each in family)


def _closure(start: _Class, step: Callable[[_Class], Sequence[_Class]]) -> list[_Class]:
    found = [start]
    for each in found:
        if len(found) <= _MOST_RELATIVES + 1:
            found += [other for other in step(each)[: _MOST_RELATIVES + 1] if other not in found]
    return found[1:]
