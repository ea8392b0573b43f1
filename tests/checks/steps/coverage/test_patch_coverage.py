"""Which changed lines count as statements, and whether each is a hit, a partial or a miss."""

import io
import sysconfig
import tokenize
from pathlib import Path

import pytest

from checks.core.coverage import FileCoverage, LineBranches
from checks.core.report import Counts
from checks.python.statements import statement_first_lines
from checks.steps.coverage.patch_coverage import file_patch
from tests.checks.repo import CALC

ADD = "calc/add.py"
FILE = FileCoverage.of([1, 3, 4], [5, 6], {3: LineBranches(2, frozenset({">5"})), 4: LineBranches(2, frozenset())})


def test_a_later_line_counts_as_its_statement_unless_the_tool_measures_that_line_itself():
    patch = file_patch("a.py", {1: 1, 2: 1, 4: 3, 5: 3, 9: 8}, FILE)
    assert (patch.hit, patch.partial, patch.missed, patch.continued) == ([1, 4], [], [5], {2: 1})
    assert patch.project == Counts(percent=40, hits=2, partials=1, misses=2)


def test_line_two_of_an_unrun_call_is_one_missed_statement(repo):
    code = CALC[ADD] + "def unrun():\n    print(\n        1,\n        2,\n    )\n"
    repo.start(CALC | {ADD: code})
    result = repo.write({ADD: code.replace("1,", "3,").replace("2,", "4,")}).checks("run")
    assert result.lacking == {ADD: ([4], [])}
    assert result["coverage"]["patch"] == {"percent": 0, "hits": 0, "partials": 0, "misses": 1}


def test_a_new_if_whose_false_side_never_runs_is_a_partial(calc):
    result = calc.write({ADD: "def add(a, b):\n    if a:\n        a += 0\n    return a + b\n"}).checks("run")
    assert result.lacking == {ADD: ([], [2])}
    assert result["coverage"]["patch"] == {"percent": 50, "hits": 1, "partials": 1, "misses": 0}


def test_a_file_that_no_test_imports_is_missed(calc):
    assert calc.write({"tools/new.py": '"""Doc."""\nx = 1\n\ny = 2\n'}).checks("run").lacking == {
        "tools/new.py": ([2, 4], [])
    }


def test_comments_docstrings_and_tests_are_not_statements(calc):
    calc.write({ADD: 'def add(a, b):\n    """Adds."""\n    # so\n\n    return a + b\n'}).append(
        "tests/test_add.py", "x = 1\n"
    )
    assert calc.checks("run")["coverage"]["patch"]["percent"] is None


@pytest.mark.parametrize("path", ["calc/t_test.py", "calc/testing/asserts.py"])
def test_source_that_is_named_like_a_test_is_measured(repo, path):
    repo.start(CALC | {"calc/testing/__init__.py": "", "calc/testing/tests/test_own.py": "def test_own():\n    pass\n"})
    assert repo.write({path: "def f():\n    return 1\n"}).checks("run").lacking[path][0][-1] == 2


def test_code_in_another_language_is_listed_as_not_measured(calc):
    coverage = calc.write({"calc/fast.cpp": "// fast\nint f() {\n  return 1;\n}\n"}).checks("run")["coverage"]
    assert coverage["not_measured"] == [{"path": "calc/fast.cpp", "language": "C/C++", "lines": 2, "omitted": False}]
    assert coverage["patch"]["percent"] is None


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("module", ["argparse", "dataclasses", "tokenize", "typing", "_pydecimal", "re/_parser"])
def test_statements_are_found_as_pythons_tokeniser_finds_them(module, newline):
    source = Path(sysconfig.get_path("stdlib"), f"{module}.py").read_text().replace("\n", newline)
    expected, first = {}, None
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.NEWLINE:
            first = None
        elif token.type not in (tokenize.COMMENT, tokenize.NL) and token.string.strip():
            first = first or token.start[0]
            expected |= dict.fromkeys(range(token.start[0], token.end[0] + 1), first)
    assert statement_first_lines(source) == expected
