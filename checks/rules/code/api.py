"""A public name that the change removes, or a signature that an existing call would no longer fit."""

import ast
from collections.abc import Callable, Iterator, Sequence

from checks.model.finding import Observation
from checks.rules.syntax import Function, Versions, bound, called, members

Scope = ast.Module | ast.ClassDef


def removed_names(changed: Sequence[Versions]) -> set[str]:
    """The functions and classes that no changed file defines any more."""

    def defined(tree: ast.Module) -> set[str]:
        return {node.name for node in ast.walk(tree) if isinstance(node, Function | ast.ClassDef)}

    before, after = (
        set[str]().union(*map(defined, trees)) for trees in ([e.old for e in changed], [e.new for e in changed])
    )
    return before - after


def review_api(changed: Sequence[Versions], module_of: Callable[[str], str | None]) -> Iterator[Observation]:
    """`module_of` gives a dotted name for the files that others could import."""
    methods = {
        n.name
        for each in changed
        for n in ast.walk(each.new)
        if isinstance(n, Function) and n.lineno in each.file.added
    }
    for each in changed:
        module = module_of(each.file.old_path or each.file.path)
        if not module or any(part.startswith("_") for part in module.split(".")):
            continue
        is_gone = each.file.status == "deleted" or module != module_of(each.file.path)
        if is_gone and _public(each.old, each.file.path):
            yield Observation("code-api", {"name": module}, "removed", each.file.path)
        else:
            yield from _compare(each, each.old, each.new, "", methods)


def _public(scope: Scope, path: str) -> dict[str, ast.stmt]:
    """By `__all__` where there is one. Otherwise an import is public only in a package's `__init__`."""
    definitions = {name: node for node in members(scope.body) for name in bound(node)}
    if isinstance(listed := definitions.get("__all__"), ast.Assign | ast.AnnAssign):
        names = {node.value for node in ast.walk(listed) if isinstance(node, ast.Constant)}
        return {name: node for name, node in definitions.items() if name in names}

    def is_offered(name: str, node: ast.stmt) -> bool:
        if isinstance(node, ast.ImportFrom):
            return path.endswith("__init__.py") and node.level > 0 and name != "*"
        constant = name.isupper() and len(name) > 2 and not any("TypeVar" in called(n) for n in ast.walk(node))
        return constant if isinstance(node, ast.Assign | ast.AnnAssign) else not isinstance(node, ast.Import)

    offered = ((name, node) for name, node in definitions.items() if not name.startswith("_") or name == "__init__")
    return {name: node for name, node in offered if is_offered(name, node)}


def _compare(versions: Versions, old: Scope, new: Scope, prefix: str, new_methods: set[str]) -> Iterator[Observation]:
    now = {name: node for node in members(new.body) for name in bound(node)}
    stored = {n.attr for n in ast.walk(new) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)}
    for name, before in _public(old, versions.file.path).items():
        after, facts = now.get(name), {"name": prefix + name}
        if after is None:
            # A class with a base may now inherit it, or have overridden it all along.
            inherited = isinstance(new, ast.ClassDef) and (
                name in stored | {"__init__"} or (new.bases and (name in new_methods or _calls_super(before)))
            )
            if not inherited and not now.keys() & {"*", "__getattr__"}:
                yield Observation("code-api", facts, "removed", *versions.place_of_old(before))
        elif isinstance(before, ast.ClassDef) and isinstance(after, ast.ClassDef):
            yield from _compare(versions, before, after, f"{prefix}{name}.", new_methods)
        elif isinstance(before, Function) and isinstance(after, Function):
            for case, parameter in list(_breaks(before, after, is_method=bool(prefix)))[:1]:
                yield Observation("code-api", facts | {"parameter": parameter}, case, versions.file.path, after.lineno)


def _calls_super(node: ast.stmt) -> bool:
    return any(isinstance(each, ast.Name) and each.id in ("super", "override") for each in ast.walk(node))


def _breaks(before: Function, after: Function, is_method: bool) -> Iterator[tuple[str, str]]:
    def positional(function: Function) -> list[str]:
        has_self = is_method and "staticmethod" not in map(called, function.decorator_list)
        return [each.arg for each in (*function.args.posonlyargs, *function.args.args)][has_self:]

    def required(function: Function) -> list[str]:
        args, listed = function.args, positional(function)
        named = [each.arg for each, default in zip(args.kwonlyargs, args.kw_defaults, strict=True) if default is None]
        return listed[: max(0, len(listed) - len(args.defaults))] + named

    def keywords(function: Function) -> list[str]:
        own = (each.arg for each in (*function.args.args, *function.args.kwonlyargs))
        return [name for name in own if name not in ("self", "cls") and not name.startswith("_")]

    was, now = positional(before), positional(after)
    if not after.args.kwarg:
        yield from (("parameter", name) for name in keywords(before) if name not in keywords(after))
    for at, name in enumerate(was):
        if (name in now and now.index(name) != at) or (at >= len(now) and not after.args.vararg):
            yield "position", name
    renamed = {new for old, new in zip(was, now, strict=False) if old in required(before)}
    yield from (("required", name) for name in required(after) if name not in {*required(before), *renamed})
    for old, new in ((before.args.vararg, after.args.vararg), (before.args.kwarg, after.args.kwarg)):
        if old and not new and len(now) + len(after.args.kwonlyargs) <= len(was) + len(before.args.kwonlyargs):
            yield "parameter", old.arg
