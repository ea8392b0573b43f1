"""The rule `code-api`: the change removes a public name, or edits a signature so that an existing call breaks.

griffe compares the two versions of each changed module. This module decides which files to compare, and drops the
removals that callers cannot notice, such as that of a method which is now inherited.
"""

import ast
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import griffe

from checks.core.observation import Observation
from checks.python.syntax import FunctionNode, ModuleChange
from checks.steps.analyse.class_index import ClassIndex
from checks.steps.analyse.public_api import PublicApi
from checks.steps.analyse.signature_breaks import ignore_harmless_renames, main_signature_break

ModuleNameLookup = Callable[[str], str | None]
"""Returns the dotted name by which other projects import a file, or None if they cannot import it."""

# griffe's visitor raises these on some unusual but valid code, such as a property setter that has no getter.
_GRIFFE_ERRORS = (griffe.GriffeError, AttributeError, LookupError, TypeError, ValueError)


def find_api_breaks(
    changes: Sequence[ModuleChange],
    old_module_name: ModuleNameLookup,
    new_module_name: ModuleNameLookup,
    classes: ClassIndex,
) -> Iterator[Observation]:
    """Compare each public module with whichever file has its name now: `a.py` may have become `a/__init__.py`."""
    old_modules = {}
    new_modules = {}
    for change in changes:
        file = change.file
        old_name = old_module_name(file.old_path or file.path)
        if old_name and file.status != "added" and not _is_private_module(old_name):
            old_modules[old_name] = change
        if file.status != "deleted":
            new_modules[new_module_name(file.path)] = change

    added_functions = _added_function_names(changes)
    removed_modules = {name: change for name, change in old_modules.items() if name not in new_modules}
    reported_modules = set()
    for name, before in old_modules.items():
        try:
            old_api = PublicApi(name, before.file.old_path or before.file.path, before.old)
            if name in new_modules:
                yield from _ModuleComparison(old_api, before, new_modules[name], added_functions, classes).breaks()
                continue
        except _GRIFFE_ERRORS as error:
            yield Observation("code-unanalysed", {"tool": "griffe", "error": repr(error)}, "tool", before.file.path)
            continue
        # A removed package is reported once, and not once for each module in it.
        outermost = _outermost_removed_package(name, removed_modules)
        if old_api.has_public_names and outermost not in reported_modules:
            reported_modules.add(outermost)
            yield Observation("code-api", {"name": outermost}, "removed", removed_modules[outermost].file.path)


def _is_private_module(module_name: str) -> bool:
    return any(part.startswith("_") for part in module_name.split("."))


def _added_function_names(changes: Sequence[ModuleChange]) -> set[str]:
    names = set()
    for change in changes:
        for node in ast.walk(change.new):
            if isinstance(node, FunctionNode) and node.lineno in change.file.added_lines:
                names.add(node.name)
    return names


def _outermost_removed_package(module_name: str, removed_modules: Mapping[str, ModuleChange]) -> str:
    """Return the outermost package that was removed together with a module, or else the module's own name."""
    parts = module_name.split(".")
    for length in range(1, len(parts)):
        package = ".".join(parts[:length])
        if package in removed_modules:
            return package
    return module_name


class _ModuleComparison:
    """Compares two versions of a module. `before` is the file that it was in, and `after` is the file it is in now."""

    def __init__(
        self,
        old_api: PublicApi,
        before: ModuleChange,
        after: ModuleChange,
        added_functions: Collection[str],
        classes: ClassIndex,
    ) -> None:
        self._old_api = old_api
        self._new_api = PublicApi(old_api.module.name, after.file.path, after.new)
        self._before = before
        self._after = after
        self._added_functions = added_functions
        self._classes = classes

    def breaks(self) -> Iterator[Observation]:
        """Yield at most one observation for each public name."""
        old_module = self._old_api.module
        new_module = self._new_api.module
        ignore_harmless_renames(old_module, new_module)
        breakages_by_name = defaultdict(list)
        for breakage in griffe.find_breaking_changes(old_module, new_module):
            breakages_by_name[self._old_api.name_in_module(breakage.obj)].append(breakage)

        for name, breakages in breakages_by_name.items():
            old_member = old_module.get_member(name)
            if isinstance(breakages[0], griffe.ObjectRemovedBreakage):
                if not self._may_still_exist(name):
                    yield self._removal(name)
                continue
            new_member = new_module.get_member(name)
            if isinstance(old_member, griffe.Function) and isinstance(new_member, griffe.Function):
                signature_break = main_signature_break(breakages, old_member, new_member)
                if signature_break:
                    facts = {"name": name, "parameter": signature_break.parameter}
                    line = self._new_api.statement_of(new_member).lineno
                    yield Observation("code-api", facts, signature_break.case, self._after.file.path, line)

    def _may_still_exist(self, dotted_name: str) -> bool:
        """Return whether callers may still find a name that its module or class no longer defines."""
        class_name, _, name = dotted_name.rpartition(".")
        scope = self._new_api.module.get_member(class_name) if class_name else self._new_api.module
        if "*" in scope.members or "__getattr__" in scope.members:  # `*` stands for a wildcard import
            return True
        if not class_name:
            return False

        class_node = self._new_api.statement_of(scope)
        assert isinstance(class_node, ast.ClassDef)
        if name == "__init__" or _assigns_attribute(class_node, name):
            return True
        if not class_node.bases:
            return False
        may_have_moved_to_base = name in self._added_functions
        return (
            may_have_moved_to_base
            or _is_override(self._old_statement(dotted_name))
            or self._classes.inherits(self._after.new, class_node, name)
        )

    def _removal(self, name: str) -> Observation:
        """Return the observation for a removed name, placed where the name used to be if that file still exists."""
        if self._before is not self._after:
            return Observation("code-api", {"name": name}, "removed", self._after.file.path, line=1)
        path, line = self._before.place_of_old(self._old_statement(name))
        return Observation("code-api", {"name": name}, "removed", path, line)

    def _old_statement(self, name: str) -> ast.stmt:
        return self._old_api.statement_of(self._old_api.module.get_member(name))


def _assigns_attribute(class_node: ast.ClassDef, name: str) -> bool:
    """Return whether a class has an assignment such as `self.NAME = ...`."""
    for node in ast.walk(class_node):
        if isinstance(node, ast.Attribute) and node.attr == name and isinstance(node.ctx, ast.Store):
            return True
    return False


def _is_override(method: ast.stmt) -> bool:
    """Return whether a method calls `super()` or is marked `@override`, which shows that a base class has it too."""
    return any(isinstance(node, ast.Name) and node.id in ("super", "override") for node in ast.walk(method))
