"""Looks up the project's classes, their base classes and their subclasses, without importing anything.

Classes are matched by name alone, so two classes with the same name both count as the base of a subclass. That can
hide a finding, but it cannot cause a wrong one. Modules are parsed only when they contain a name that is looked up.
"""

import ast
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from checks.python.syntax import dotted_name, member_statements, names_bound_by

ModuleSearch = Callable[[str], Sequence[ast.Module]]
"""Returns the syntax trees of the project's modules in which a word occurs."""

MAX_RELATED_CLASSES = 50  # the search for ancestors or descendants stops once it has found more than this
_BASES_WITHOUT_METHODS = {"object", "ABC", "Generic", "Protocol"}


@dataclass(frozen=True)
class ClassInfo:
    node: ast.ClassDef
    members: frozenset[str]
    """The names that the class's own body defines."""
    project_bases: frozenset[str]
    """The names of the direct base classes that belong to the project."""
    has_external_base: bool
    """Whether a direct base class comes from outside the project, such as `torch.nn.Module`."""

    @property
    def name(self) -> str:
        return self.node.name


class ClassIndex:
    """The project's classes. `packages` are the top-level names under which the project's own code is imported."""

    def __init__(self, search: ModuleSearch, packages: Collection[str]) -> None:
        self._search = search
        self._packages = packages
        # The caches belong to the instance, so that the syntax trees are freed with it.
        self.classes_in = cache(self._find_classes_in)
        self.classes_named = cache(self._find_classes_named)
        self.classes_defining = cache(self._find_classes_defining)
        self.may_be_set_dynamically = cache(self._find_dynamic_assignment)
        self.ancestors = cache(self._find_ancestors)
        self._subclasses_of = cache(self._find_subclasses_of)

    def descendants(self, base: ClassInfo) -> list[ClassInfo]:
        """Return the direct and indirect subclasses of a class."""
        return _reachable_classes(base, lambda parent: self._subclasses_of(parent.name))

    def inherits(self, tree: ast.Module, node: ast.ClassDef, member: str) -> bool:
        """Return whether the class `node` of the module `tree` inherits `member` from a class in the project."""
        subclass = next(info for info in self.classes_in(tree) if info.node is node)
        return any(member in base.members for base in self.ancestors(subclass) if base.name != subclass.name)

    def _find_classes_in(self, tree: ast.Module) -> list[ClassInfo]:
        nodes = list(ast.walk(tree))
        class_nodes = [node for node in nodes if isinstance(node, ast.ClassDef)]
        project_names = {node.name: node.name for node in class_nodes}
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                project_names.update(self._names_imported_from_project(node))
        return [_describe_class(node, project_names) for node in class_nodes]

    def _names_imported_from_project(self, node: ast.Import | ast.ImportFrom) -> dict[str, str]:
        """Return the original name of each project name that an import binds, by its name in the importing module."""
        names = {}
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                is_from_project = node.level > 0 or _first_part(node.module or "") in self._packages
            else:
                is_from_project = _first_part(alias.name) in self._packages
            if is_from_project:
                names[_first_part(alias.asname or alias.name)] = alias.name
        return names

    def _classes_in_modules_with(self, word: str) -> list[ClassInfo]:
        classes = []
        for tree in self._search(word):
            classes += self.classes_in(tree)
        return classes

    def _find_classes_named(self, name: str) -> list[ClassInfo]:
        return [info for info in self._classes_in_modules_with(name) if info.name == name]

    def _find_classes_defining(self, member: str) -> list[ClassInfo]:
        return [info for info in self._classes_in_modules_with(member) if member in info.members]

    def _find_subclasses_of(self, name: str) -> list[ClassInfo]:
        return [info for info in self._classes_in_modules_with(name) if name in info.project_bases]

    def _find_ancestors(self, subclass: ClassInfo) -> list[ClassInfo]:
        return _reachable_classes(subclass, self._direct_bases)

    def _direct_bases(self, subclass: ClassInfo) -> list[ClassInfo]:
        bases = []
        for name in subclass.project_bases:
            bases += self.classes_named(name)
        return bases

    def _find_dynamic_assignment(self, member: str) -> bool:
        """Return whether any code assigns `x.MEMBER`, or has the name as a string, as `setattr` and `hasattr` need."""
        for tree in self._search(member):
            for node in ast.walk(tree):
                if isinstance(node, ast.Attribute) and node.attr == member and isinstance(node.ctx, ast.Store):
                    return True
                if isinstance(node, ast.Constant) and node.value == member:
                    return True
        return False


def _describe_class(node: ast.ClassDef, project_names: Mapping[str, str]) -> ClassInfo:
    """Summarise a class. `project_names` maps its module's names for the project's own code to the original names."""
    num_bases = 0
    project_bases = set()
    for base in node.bases:
        if isinstance(base, ast.Subscript):  # a generic base, such as `Base[int]`
            base = base.value
        parts = dotted_name(base).split(".")
        if parts[-1] in _BASES_WITHOUT_METHODS:
            continue
        num_bases += 1
        if parts[0] in project_names:
            project_bases.add(parts[-1] if len(parts) > 1 else project_names[parts[0]])

    members = set()
    for statement in member_statements(node.body):
        members.update(names_bound_by(statement))
    # In `class Thread(Thread)`, the base is another class of the same name, which a lookup by name cannot identify.
    has_external_base = len(project_bases) < num_bases or node.name in project_bases
    return ClassInfo(node, frozenset(members), frozenset(project_bases), has_external_base)


def _first_part(dotted: str) -> str:
    return dotted.partition(".")[0]


def _reachable_classes(start: ClassInfo, neighbours: Callable[[ClassInfo], Sequence[ClassInfo]]) -> list[ClassInfo]:
    """Search breadth first from `start`. A result longer than `MAX_RELATED_CLASSES` may be incomplete."""
    found = [start]
    for current in found:  # the list grows during the loop
        if len(found) - 1 > MAX_RELATED_CLASSES:
            break
        candidates = neighbours(current)[: MAX_RELATED_CLASSES + 1]
        found += [candidate for candidate in candidates if candidate not in found]
    return found[1:]
