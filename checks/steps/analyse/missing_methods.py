"""Finds a call `self.name()` in a class that lacks the method, where another class in the project has it.

This is the typical mistake when code is copied from one class to a similar one. A type checker finds it only if it can
resolve every base class and none of them defines `__getattr__`, which the layers of Paddle and PyTorch do.
"""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from checks.core.observation import Observation
from checks.python.syntax import FunctionNode, ModuleChange, dotted_name, member_statements
from checks.steps.analyse.class_index import MAX_RELATED_CLASSES, ClassIndex, ClassInfo
from checks.steps.analyse.moved_lines import moved_lines


@dataclass(frozen=True)
class _SelfCall:
    method: str
    line: int


def find_missing_methods(changes: Sequence[ModuleChange], classes: ClassIndex) -> Iterator[Observation]:
    """Report the calls that the change adds, and the older calls whose method the change removes from their class."""
    old_calls = set()
    for change in changes:
        for old_class in classes.classes_in(change.old):
            for call in _self_calls(old_class.node):
                old_calls.add((old_class.name, old_class.project_bases, call.method))
    moved = moved_lines(change.file for change in changes)

    for change in changes:
        path = change.file.path
        old_members: set[tuple[str, str]] = set()
        for old_class in classes.classes_in(change.old):
            old_members.update((old_class.name, member) for member in old_class.members)

        for caller in classes.classes_in(change.new):
            for call in _self_calls(caller.node):
                if call.method in caller.members:
                    continue
                # A call that was moved together with its class and that class's bases is not a new mistake.
                was_moved = (path, call.line) in moved and (caller.name, caller.project_bases, call.method) in old_calls
                call_is_new = call.line in change.file.added_lines and not was_moved
                method_was_removed = (caller.name, call.method) in old_members
                if call_is_new or method_was_removed:
                    yield from _check_call(caller, call, path, classes)


def _self_calls(class_node: ast.ClassDef) -> Iterator[_SelfCall]:
    for method in member_statements(class_node.body):
        if not isinstance(method, FunctionNode):
            continue
        nodes = list(ast.walk(method))
        if any(isinstance(node, ast.ClassDef) for node in nodes):
            continue  # inside a nested class, `self` is a different object
        for node in nodes:
            if isinstance(node, ast.Call):
                receiver, _, name = dotted_name(node).rpartition(".")
                if receiver == "self":
                    yield _SelfCall(name, node.lineno)


def _check_call(caller: ClassInfo, call: _SelfCall, path: str, classes: ClassIndex) -> Iterator[Observation]:
    """Yield an observation if nothing can give `caller` the method, and an unrelated class defines it."""
    hierarchy = [caller, *classes.ancestors(caller)]
    if _may_define(hierarchy, call.method) or caller.name.endswith("Mixin"):
        return
    has_unknown_base = any(_has_unknown_base(info, classes) for info in hierarchy)
    if has_unknown_base and not call.method.startswith("_"):
        return  # a base class from a library may have any public method

    # `self` may be an instance of a subclass, which may define the method or inherit it from another base.
    descendants = classes.descendants(caller)
    subclass_hierarchies = list(descendants)
    for descendant in descendants:
        subclass_hierarchies += classes.ancestors(descendant)
    if _may_define(subclass_hierarchies, call.method) or classes.may_be_set_dynamically(call.method):
        return

    definers = classes.classes_defining(call.method)
    if not definers:
        return  # a name that no class defines is left to the type checker
    siblings = [info for info in definers if info.project_bases & caller.project_bases]
    closest = (siblings or definers)[0]

    # A library's base class, a decorator or a metaclass could still add the method.
    is_certain = not (has_unknown_base or caller.node.decorator_list or caller.node.keywords)
    facts = {"name": call.method, "owner": caller.name, "sibling": closest.name}
    yield Observation("code-undefined", facts, "sibling", path, call.line, may_block=is_certain)


def _has_unknown_base(info: ClassInfo, classes: ClassIndex) -> bool:
    return info.has_external_base or not all(classes.classes_named(base) for base in info.project_bases)


def _may_define(related_classes: Sequence[ClassInfo], method: str) -> bool:
    if len(related_classes) > MAX_RELATED_CLASSES:
        return True  # the search stopped early, so a class that was not read may define it
    return any(info.members & {method, "__getattr__", "__getattribute__"} for info in related_classes)
