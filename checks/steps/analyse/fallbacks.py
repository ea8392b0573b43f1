"""A new fallback that hides a missing fact, and so decides in silence what happens next."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from checks.core.change import ChangedFile
from checks.core.observation import Observation
from checks.python.syntax import FunctionNode, ModuleChange, dotted_name
from checks.steps.analyse.moved_lines import moved_lines

# To catch one of these and go on is how Python asks a question.
_QUESTIONS = {
    *("KeyError", "IndexError", "LookupError", "StopIteration", "StopAsyncIteration", "GeneratorExit", "EOFError"),
    *("ImportError", "ModuleNotFoundError", "FileNotFoundError", "FileExistsError", "ProcessLookupError", "Empty"),
    *("KeyboardInterrupt", "CancelledError", "BrokenPipeError"),
}
_BROAD = {"Exception", "BaseException"}


class _Identities(NamedTuple):
    """What may stay the same when a fallback is moved or a name in it is changed, the most exact first."""

    unchanged: str
    with_another_object: str
    with_another_attribute: str


class _Fallback(NamedTuple):
    case: str
    lines: Sequence[int]
    text: str
    identities: _Identities


def review_fallbacks(changed: Sequence[ModuleChange]) -> Iterator[Observation]:
    """Report the fallbacks that the change adds. One that was moved, or in which a name was changed, is not new."""
    old = [fallback for each in changed for fallback in _fallbacks(each.old)]
    old_texts = {fallback.text for fallback in old}
    new = [(each.file, fallback) for each in changed for fallback in _fallbacks(each.new)]
    new.sort(
        key=lambda pair: any(line in pair[0].added_lines for line in pair[1].lines)
    )  # untouched ones are paired first
    for rank in range(len(_Identities._fields)):
        old, new = _unpaired(old, new, rank)
    moved = moved_lines(each.file for each in changed) if new else set()
    for file, fallback in new:
        added = [line for line in fallback.lines if line in file.added_lines]
        if added and not (fallback.text in old_texts and (file.path, added[0]) in moved):
            yield Observation("code-fallback", {"what": fallback.text}, fallback.case, file.path, added[0])


def _unpaired(
    old: list[_Fallback], new: list[tuple[ChangedFile, _Fallback]], rank: int
) -> tuple[list[_Fallback], list[tuple[ChangedFile, _Fallback]]]:
    """Pair each old fallback with a new one that has the same identity of this rank, and return the rest of both."""
    waiting = defaultdict(list)
    for fallback in old:
        waiting[fallback.identities[rank]].append(fallback)
    unpaired = []
    for file, fallback in new:
        if partners := waiting[fallback.identities[rank]]:
            partners.pop()
        else:
            unpaired.append((file, fallback))
    return [fallback for partners in waiting.values() for fallback in partners], unpaired


def _fallbacks(tree: ast.Module) -> Iterator[_Fallback]:
    calls: dict[ast.Call, None] = {}
    for scope in (node for node in ast.walk(tree) if isinstance(node, FunctionNode | ast.Module)):
        calls |= dict.fromkeys(_steering(scope))
    for call in calls:
        text = ast.unparse(call)
        owner, attribute, default = map(ast.unparse, call.args)
        identities = _Identities(text, f"{attribute} or {default}", f"{owner} or {default}")
        yield _Fallback("default", [call.lineno], text, identities)
    for node in ast.walk(tree):
        if isinstance(node, ast.ExceptHandler):
            kinds = node.type.elts if isinstance(node.type, ast.Tuple) else [node.type] if node.type else []
            names = {dotted_name(kind).rpartition(".")[2] for kind in kinds} or _BROAD
            ignored = all(isinstance(each, ast.Pass) or _is_literal_statement(each) for each in node.body)
            if (ignored and names - _QUESTIONS) or (names & _BROAD and all(map(_is_mute, node.body))):
                text = f"except {', '.join(map(dotted_name, kinds))}".strip()
                yield _swallowed([node.lineno, node.body[0].lineno], text, names)
        elif (
            isinstance(node, ast.Call)
            and dotted_name(node).endswith("suppress")
            and _BROAD & set(map(dotted_name, node.args))
        ):
            yield _swallowed([node.lineno], ast.unparse(node), set(map(dotted_name, node.args)))


def _swallowed(lines: Sequence[int], text: str, exceptions: set[str]) -> _Fallback:
    caught = "Exception" if exceptions & _BROAD else ", ".join(sorted(exceptions))
    return _Fallback("swallowed", lines, text, _Identities(text, caught, caught))


def _steering(scope: FunctionNode | ast.Module) -> Iterator[ast.Call]:
    """The calls of `getattr` with a default whose value is tested, there or through a variable."""
    inside = [
        node for each in scope.body if not isinstance(each, FunctionNode | ast.ClassDef) for node in ast.walk(each)
    ]
    tests = [node.test for node in inside if isinstance(node, ast.If | ast.IfExp | ast.While)]
    tests += [test for node in inside if isinstance(node, ast.comprehension) for test in node.ifs]
    tested = {
        dotted_name(node) for test in tests for node in ast.walk(test) if isinstance(node, ast.Name | ast.Attribute)
    }
    for node in inside:
        match node:
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                tests += [value] if dotted_name(target) in tested else []
    for call in (node for test in tests for node in ast.walk(test)):
        match call:
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(name)), default]):
                is_probe = name.startswith("__") or dotted_name(owner) in ("sys", "os", "signal", "socket")
                if not is_probe and _is_literal(default):
                    yield call


def _is_literal(node: ast.expr | None) -> bool:
    return node is None or not any(isinstance(each, ast.Name | ast.Call) for each in ast.walk(node))


def _is_literal_statement(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and _is_literal(node.value)


def _is_mute(node: ast.stmt) -> bool:
    return isinstance(node, ast.Pass | ast.Continue | ast.Break) or (
        isinstance(node, ast.Return | ast.Assign | ast.Expr) and _is_literal(node.value)
    )
