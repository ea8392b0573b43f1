"""A public name that the change removes, or a signature that an existing call would no longer fit."""

import ast
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from checks.core.observation import Observation
from checks.python.syntax import FunctionNode, ModuleChange, dotted_name, member_statements, names_bound_by
from checks.steps.analyse.missing_methods import ClassIndex

Scope = ast.Module | ast.ClassDef
ModuleOf = Callable[[str], str | None]  # the dotted name of a file, if others can import it


def removed_names(changed: Sequence[ModuleChange]) -> set[str]:
    """The functions and classes that no changed file defines any more."""

    def defined(tree: ast.Module) -> set[str]:
        return {node.name for node in ast.walk(tree) if isinstance(node, FunctionNode | ast.ClassDef)}

    before, after = (
        set[str]().union(*map(defined, trees)) for trees in ([e.old for e in changed], [e.new for e in changed])
    )
    return before - after


def review_api(
    changed: Sequence[ModuleChange], old_module_of: ModuleOf, new_module_of: ModuleOf, classes: ClassIndex
) -> Iterator[Observation]:
    """Compare each public module with whichever file has its name now: `a.py` may have become `a/__init__.py`."""
    new_methods = {
        node.name
        for each in changed
        for node in ast.walk(each.new)
        if isinstance(node, FunctionNode) and node.lineno in each.file.added_lines
    }
    new_modules = {new_module_of(each.file.path): each for each in changed if each.file.status != "deleted"}
    old_modules = {}
    for each in changed:
        module = old_module_of(each.file.old_path or each.file.path)
        if module and each.file.status != "added" and not any(part.startswith("_") for part in module.split(".")):
            old_modules[module] = each

    gone = {}
    for module, before in old_modules.items():
        if after := new_modules.get(module):
            yield from _Comparison(before, after, new_methods, classes).compare(before.old, after.new, "")
        else:
            gone[module] = before
    yield from _removed_modules(gone)


def _removed_modules(gone: Mapping[str, ModuleChange]) -> Iterator[Observation]:
    """Report the modules that offered a public name. A package that is gone stands for all the modules in it."""
    reported: set[str] = set()
    for module, before in gone.items():
        parts = module.split(".")
        enclosing = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
        outermost = next(name for name in enclosing if name in gone)
        if outermost not in reported and _public(before.old, before.file.old_path or before.file.path):
            reported.add(outermost)
            yield Observation("code-api", {"name": outermost}, "removed", gone[outermost].file.path)


def _public(scope: Scope, path: str) -> dict[str, ast.stmt]:
    """By `__all__` where there is one. Otherwise an import is public only in a package's `__init__`."""
    definitions = {name: node for node in member_statements(scope.body) for name in names_bound_by(node)}
    if isinstance(listed := definitions.get("__all__"), ast.Assign | ast.AnnAssign):
        names = {node.value for node in ast.walk(listed) if isinstance(node, ast.Constant)}
        return {name: node for name, node in definitions.items() if name in names}

    def is_offered(name: str, node: ast.stmt) -> bool:
        if isinstance(node, ast.ImportFrom):
            return path.endswith("__init__.py") and node.level > 0 and name != "*"
        constant = name.isupper() and len(name) > 2 and not any("TypeVar" in dotted_name(n) for n in ast.walk(node))
        return constant if isinstance(node, ast.Assign | ast.AnnAssign) else not isinstance(node, ast.Import)

    offered = ((name, node) for name, node in definitions.items() if not name.startswith("_") or name == "__init__")
    return {name: node for name, node in offered if is_offered(name, node)}


@dataclass(frozen=True)
class _Comparison:
    """The file that a module was in, and the file that it is in now. They are usually the same."""

    before: ModuleChange
    after: ModuleChange
    new_methods: Collection[str]
    classes: ClassIndex

    def compare(self, old: Scope, new: Scope, prefix: str) -> Iterator[Observation]:
        definitions = {name: node for node in member_statements(new.body) for name in names_bound_by(node)}
        may_provide_any_name = bool(definitions.keys() & {"*", "__getattr__"})
        for name, old_node in _public(old, self.before.file.old_path or self.before.file.path).items():
            new_node, facts = definitions.get(name), {"name": prefix + name}
            if new_node is None:
                if not may_provide_any_name and not self._class_still_has(new, name, old_node):
                    yield Observation("code-api", facts, "removed", *self._place_of_removed(old_node))
            elif isinstance(old_node, ast.ClassDef) and isinstance(new_node, ast.ClassDef):
                yield from self.compare(old_node, new_node, f"{prefix}{name}.")
            elif isinstance(old_node, FunctionNode) and isinstance(new_node, FunctionNode):
                breaks = _breaks(old_node, new_node, is_method=bool(prefix))
                for case, parameter in islice(breaks, 1):
                    facts["parameter"] = parameter
                    yield Observation("code-api", facts, case, self.after.file.path, new_node.lineno)

    def _class_still_has(self, scope: Scope, name: str, old_node: ast.stmt) -> bool:
        """Tell whether a class that no longer defines a name sets it on its instances, or inherits it."""
        if not isinstance(scope, ast.ClassDef):
            return False
        attributes = (node for node in ast.walk(scope) if isinstance(node, ast.Attribute))
        if name == "__init__" or any(node.attr == name and isinstance(node.ctx, ast.Store) for node in attributes):
            return True
        if not scope.bases:
            return False
        return name in self.new_methods or _calls_super(old_node) or self.classes.inherits(self.after.new, scope, name)

    def _place_of_removed(self, node: ast.stmt) -> tuple[str, int | None]:
        if self.before is self.after:
            return self.before.place_of_old(node)
        return self.after.file.path, 1


def _calls_super(node: ast.stmt) -> bool:
    return any(isinstance(each, ast.Name) and each.id in ("super", "override") for each in ast.walk(node))


def _breaks(before: FunctionNode, after: FunctionNode, is_method: bool) -> Iterator[tuple[str, str]]:
    def positional(function: FunctionNode) -> list[str]:
        has_self = is_method and "staticmethod" not in map(dotted_name, function.decorator_list)
        return [each.arg for each in (*function.args.posonlyargs, *function.args.args)][has_self:]

    def required(function: FunctionNode) -> list[str]:
        args, listed = function.args, positional(function)
        named = [each.arg for each, default in zip(args.kwonlyargs, args.kw_defaults, strict=True) if default is None]
        return listed[: max(0, len(listed) - len(args.defaults))] + named

    def keywords(function: FunctionNode) -> list[str]:
        own = (each.arg for each in (*function.args.args, *function.args.kwonlyargs))
        return [name for name in own if name not in ("self", "cls") and not name.startswith("_")]

    was, now = positional(before), positional(after)
    if not after.args.kwarg:
        yield from (("parameter", name) for name in keywords(before) if name not in keywords(after))
    renamed = {new for old, new in zip(was, now, strict=False) if old in required(before)}
    yield from (("required", name) for name in required(after) if name not in {*required(before), *renamed})
    # This comes after the others because a new or a lost parameter is the usual cause of it.
    for at, name in enumerate(was):
        if (name in now and now.index(name) != at) or (at >= len(now) and not after.args.vararg):
            yield "position", name
    for old, new in ((before.args.vararg, after.args.vararg), (before.args.kwarg, after.args.kwarg)):
        if old and not new and len(now) + len(after.args.kwonlyargs) <= len(was) + len(before.args.kwonlyargs):
            yield "parameter", old.arg
