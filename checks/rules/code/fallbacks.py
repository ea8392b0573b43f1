"""A new fallback that hides a missing fact, and so decides in silence what happens next."""

import ast
from collections import Counter
from collections.abc import Iterator, Sequence

from checks.model.finding import Observation
from checks.rules.syntax import Function, Versions, called

# To catch one of these and go on is how Python asks a question.
_QUESTIONS = {
    *("KeyError", "IndexError", "LookupError", "StopIteration", "StopAsyncIteration", "GeneratorExit", "EOFError"),
    *("ImportError", "ModuleNotFoundError", "FileNotFoundError", "FileExistsError", "ProcessLookupError", "Empty"),
    *("KeyboardInterrupt", "CancelledError", "BrokenPipeError"),
}
_BROAD = {"Exception", "BaseException"}


def review_fallbacks(changed: Sequence[Versions]) -> Iterator[Observation]:
    """One that was only moved, if even to another file, is not new."""
    known = Counter(gist for each in changed for _, _, gist in _fallbacks(each.old))
    found = [(each.file, *fallback) for each in changed for fallback in _fallbacks(each.new)]
    for file, case, lines, gist in sorted(found, key=lambda it: any(line in it[0].added for line in it[2])):
        known[gist] -= 1
        if known[gist] < 0 and (added := [line for line in lines if line in file.added]):
            yield Observation("code-fallback", {"what": gist}, case, file.path, added[0])


def _fallbacks(tree: ast.Module) -> Iterator[tuple[str, Sequence[int], str]]:
    seen: set[ast.Call] = set()
    for scope in (node for node in ast.walk(tree) if isinstance(node, Function | ast.Module)):
        for call in set(_steering(scope)) - seen:
            seen.add(call)
            yield "default", [call.lineno], ast.unparse(call)
    for node in ast.walk(tree):
        if isinstance(node, ast.ExceptHandler):
            kinds = node.type.elts if isinstance(node.type, ast.Tuple) else [node.type] if node.type else []
            names = {called(kind).rpartition(".")[2] for kind in kinds} or _BROAD
            ignored = all(isinstance(each, ast.Pass) or _is_literal_statement(each) for each in node.body)
            if (ignored and names - _QUESTIONS) or (names & _BROAD and all(map(_is_mute, node.body))):
                yield "swallowed", [node.lineno, node.body[0].lineno], f"except {', '.join(map(called, kinds))}".strip()
        elif isinstance(node, ast.Call) and called(node).endswith("suppress") and _BROAD & set(map(called, node.args)):
            yield "swallowed", [node.lineno], ast.unparse(node)


def _steering(scope: Function | ast.Module) -> Iterator[ast.Call]:
    """The calls of `getattr` with a default whose value is tested, there or through a variable."""
    inside = [node for each in scope.body if not isinstance(each, Function | ast.ClassDef) for node in ast.walk(each)]
    tests = [node.test for node in inside if isinstance(node, ast.If | ast.IfExp | ast.While)]
    tests += [test for node in inside if isinstance(node, ast.comprehension) for test in node.ifs]
    tested = {called(node) for test in tests for node in ast.walk(test) if isinstance(node, ast.Name | ast.Attribute)}
    for node in inside:
        match node:
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                tests += [value] if called(target) in tested else []
    for call in (node for test in tests for node in ast.walk(test)):
        match call:
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(name)), default]):
                is_probe = name.startswith("__") or called(owner) in ("sys", "os", "signal", "socket")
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
