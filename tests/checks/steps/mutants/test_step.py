"""Whether the tests notice a mistake on a changed line."""

import ast

import pytest

from checks.steps.mutants.mutations import mutations
from tests.checks.repo import ROOT

SOURCE = """\
def fee(age, days):
    if age < 18:
        return 0
    print("charging", days + 1)
    return 5 * days

def never(x):
    return x + 1
"""
TESTS = "from fees import fee\ndef test_child():\n    assert fee(5, 2) == 0\n"
TESTS += "def test_adult():\n    assert fee(30, 2) == 10\n"


@pytest.fixture
def fees(repo):
    return repo.start({"README.md": ""}).write({"fees.py": SOURCE, "tests/test_fees.py": TESTS})


def test_a_survivor_is_a_one_line_diff_that_never_blocks_and_the_right_test_catches_it(fees):
    fees.write({"checks.toml": 'levels.mutant-survived = "error"', "fees.py": SOURCE.replace("\n", "\r\n").encode()})
    result = fees.review(["mutants"])
    assert (result.code, result["mutants"]) == (0, {"caught": 2, "survived": 1, "untried": 0})
    assert [(f["line"], f["detail"]) for f in result.findings("mutant-")] == [(2, "- if age < 18:\n+ if age <= 18:")]
    assert "+ if age <= 18:" in fees.cli("show").out
    result = fees.append("tests/test_fees.py", "def test_18():\n    assert fee(18, 1) == 5\n").review(["mutants"])
    assert result["mutants"] == {"caught": 3, "survived": 0, "untried": 0}


@pytest.mark.parametrize(
    "files",
    [
        {"checks.toml": "mutants.seconds = 0.001"},
        {"tests/test_fees.py": TESTS.replace("assert ", "") + "    fee(1, 1), open('.git/HEAD')\n"},
    ],
    ids=["no time", "tests that fail in a copy"],
)
def test_what_was_not_tried_is_not_called_caught(fees, files):
    assert fees.write(files).review(["mutants"])["mutants"] == {"caught": 0, "survived": 0, "untried": 3}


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
        ("_MOST_SHOWN = 20", None),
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
    assert [each.after for each in mutations(line + "\n", {1})] == ([mutated] if mutated else [])


def test_every_mutant_of_real_code_compiles_and_differs():
    count = 0
    for path in (ROOT / "engine/config").glob("*.py"):
        source = path.read_text()
        rows, original = source.split("\n"), ast.dump(ast.parse(source))
        for each in mutations(source, range(len(rows))):
            count += 1
            assert ast.dump(ast.parse("\n".join([*rows[: each.line - 1], each.after, *rows[each.line :]]))) != original
    assert count > 50


def test_mutants_come_in_the_order_of_their_lines():
    assert [each.line for each in mutations("x = True\ny = a < b\n", {1, 2})] == [1, 2]


def test_a_file_with_a_lone_carriage_return_gets_none_since_git_and_python_count_its_lines_differently():
    assert mutations("x = a\ry = b\rz = a < b\n", {1, 2, 3}) == []
