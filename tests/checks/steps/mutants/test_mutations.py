"""The mistake that each kind of line gets."""

import ast

import pytest

from checks.steps.mutants.mutations import mutations
from tests.checks.repo import ROOT


@pytest.mark.parametrize(
    ("line", "mutated"),
    [
        ("y = 'é' if (a) >= b else c", "y = 'é' if (a) > b else c"),
        ("n = seqs * (k + 1)", "n = seqs"),
        ("n = (a or b) - 1", "n = (a or b)"),
        ("n = a // b", "n = a % b"),
        ("ok = a and b", "ok = a or b"),
        ("n += step", "n = step"),
        ("n = min(a, b)", "n = max(a, b)"),
        ("name = text.strip()", "name = text"),
        ("pool.free(page)", "pass"),
        ("ok = a is not None", "ok = a is None"),
        ("self.logger.info('%d', n + 1)", None),
        ("raise ValueError(n + 1)", None),
        ("text = f'{n + 1}' + tail", None),
        ("wait(timeout=n + 1).x", None),
        ("x: Literal[1] = y", None),
        ("_MAX_SHOWN = 20", None),
        ("pairs = zip(a, b, strict=True)", None),
        ("option = flag(help=f(1))", None),
        ("assert n < 1", None),
        ("rows = f(key=a < b)", "rows = f(key=a <= b)"),
        ("n += a // b", "n = a // b"),
        ("row = f(7, sorted(a))", "row = f(7, a)"),
        ("row = f(7, a.strip())", "row = f(7, a)"),
        ("f(a.strip())", "pass"),
        ("ok = a == (not b)", "ok = a != (not b)"),
        ("ok = a in (not b)", "ok = a not in (not b)"),
        ("helpers = 2", "helpers = 3"),
        ("MAX_LAYERS = 1024", "MAX_LAYERS = 1025"),
        ("_ROW_BYTES = 2 * width", "_ROW_BYTES = width"),
        ("rows = sorted(a or b)", "rows = sorted(a and b)"),
        ("rows = sorted(found)", "rows = found"),
        ("rows = list(found).pop()", None),
        ("rows = copy.copy(found)", None),
        ("n = f(a + 1) < b", "n = f(a + 1) <= b"),
        ("n = f(a // b, c + 1)", "n = f(a // b, c)"),
        ("n = min(a // b, c)", "n = min(a % b, c)"),
        ("n = f(7, min(a, b))", "n = f(7, max(a, b))"),
        ("ok = a == 7", "ok = a == 8"),
        ("f = g(True, not a)", "f = g(True, a)"),
        ("n = b if a else True", "n = b if a else False"),
        ("n = a if b else c", "n = a if not b else c"),
    ],
)
def test_the_mistake_that_a_line_gets(line, mutated):
    assert [mutation.after for mutation in mutations(line + "\n", {1})] == ([mutated] if mutated else [])


def test_every_mutant_of_real_code_compiles_and_differs():
    count = 0
    for path in (ROOT / "engine/config").glob("*.py"):
        source = path.read_text()
        original = ast.dump(ast.parse(source))
        for mutation in mutations(source, range(source.count("\n") + 1)):
            count += 1
            lines = source.split("\n")
            lines[mutation.line - 1] = mutation.after
            assert ast.dump(ast.parse("\n".join(lines))) != original
    assert count > 50


def test_mutants_come_in_the_order_of_their_lines():
    assert [mutation.line for mutation in mutations("x = True\ny = a < b\n", {1, 2})] == [1, 2]


def test_a_file_with_a_lone_carriage_return_gets_none_since_git_and_python_count_its_lines_differently():
    assert mutations("x = a\ry = b\rz = a < b\n", {1, 2, 3}) == []
