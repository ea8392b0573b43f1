"""Patch and project coverage from our own run of the tests."""

import io
import json
import subprocess
import sys
import sysconfig
import tokenize
from pathlib import Path

import pytest

from checks.python.statements import statement_first_lines
from tests.checks.repo import CALC

ADD = "calc/add.py"
GRADE = """
    def grade(score):
        if score < 0:
            raise ValueError(
                "negative",
            )
        for step in range(score):
            if step > 100:  # pragma: no cover
                break
        return [n for n in range(score)
                if n % 2]
"""
TEST_GRADE = "from calc.grade import grade\ndef test_grade(): assert grade(2) == [1]\n"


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


def test_the_figures_are_those_of_coverage_py_itself(calc):
    result = calc.write({"calc/grade.py": GRADE, "tests/test_grade.py": TEST_GRADE}).checks("run", "--all")
    for command in ("run --branch --source=calc -m pytest", "json"):
        subprocess.run([sys.executable, "-m", "coverage", *command.split()], cwd=calc.path, check=True)
    oracle = json.loads((calc.path / "coverage.json").read_text())
    file, project = oracle["files"]["calc/grade.py"], result["coverage"]["project"]
    assert result.lacking == {"calc/grade.py": (file["missing_lines"], [line for line, _ in file["missing_branches"]])}
    assert (project["hits"] + project["partials"], project["misses"]) == (oracle["totals"]["covered_lines"], 1)


def test_the_threshold_blocks_and_is_met_exactly(repo):
    repo.start(CALC | {"checks.toml": "coverage.threshold = 80"})
    result = repo.append(ADD, "A = 1\nB = 2\ndef f():\n    pass\n").checks("run")
    assert (result.code, result.rules("coverage-t")) == (1, [("coverage-threshold", "error")])
    assert repo.append(ADD, "C = 3\n").checks("run").code == 0


def test_a_low_figure_cannot_block_when_the_tests_did_not_all_run(repo):
    policy = (
        "coverage.threshold = 80\n[suites.add]\ntests = 'tests/test_add.py'\n[suites.mul]\ntests = 'tests/test_mul.py'"
    )
    result = repo.start(CALC | {"checks.toml": policy}).append(ADD, "A = 1\n").checks("run", "--suite", "mul")
    assert (result.code, result.rules("coverage-t")) == (0, [("coverage-threshold", "warning")])


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.run([sys.executable, '-c', 'import child; child.work()'], cwd='/', check=True)",
        "p = multiprocessing.get_context('spawn').Process(target=child.work); p.start(); p.join()",
        "p = multiprocessing.get_context('fork').Process(target=child.work); p.start(); p.join()",
        "p = multiprocessing.get_context('fork').Pool(1); p.apply(child.work); p.close(); p.join()",
        "subprocess.run('python -c \"import child; child.work()\"; cd ..; coverage erase', shell=True, check=True)",
        "t = threading.Thread(target=child.work); t.start(); t.join()",
        "os.wait() if os.fork() else (child.work(), os._exit(0))",
        "subprocess.run([sys.executable, '-c', 'import child, os; child.work(); os.kill(os.getpid(), 15); input()'])",
    ],
    ids=["subprocess", "spawn", "fork", "pool", "coverage itself", "thread", "os.fork", "terminated"],
)
def test_the_tests_own_children_are_measured(calc, start):
    test = f"import child, multiprocessing, os, subprocess, sys, threading\ndef test_it():\n    {start}\n"
    result = calc.write({"child.py": "def work():\n    return 1\n", "tests/test_child.py": test}).checks("run")
    assert (result.code, result.lacking) == (0, {"child.py": ([], [])})


def test_the_projects_own_exclusions_apply(repo):
    settings = '[tool.coverage.run]\nomit = ["calc/gen_*"]\n[tool.coverage.report]\nexclude_also = ["def debug"]\n'
    repo.start(CALC | {"pyproject.toml": settings}).write({"calc/gen_x.py": "x = 1\n"})
    result = repo.append(ADD, "def debug():\n    pass\ndef real():\n    pass\n").checks("run")
    assert result.lacking == {ADD: ([6], [])}
    assert [(file["path"], file["omitted"]) for file in result["coverage"]["not_measured"]] == [("calc/gen_x.py", True)]


@pytest.mark.parametrize("path", ["calc/t_test.py", "calc/testing/asserts.py"])
def test_source_that_is_named_like_a_test_is_measured(repo, path):
    repo.start(CALC | {"calc/testing/__init__.py": "", "calc/testing/tests/test_own.py": "def test_own():\n    pass\n"})
    assert repo.write({path: "def f():\n    return 1\n"}).checks("run").lacking[path][0][-1] == 2


def test_code_in_another_language_is_listed_as_not_measured(calc):
    coverage = calc.write({"calc/fast.cpp": "// fast\nint f() {\n  return 1;\n}\n"}).checks("run")["coverage"]
    assert coverage["not_measured"] == [{"path": "calc/fast.cpp", "language": "C/C++", "lines": 2, "omitted": False}]
    assert coverage["patch"]["percent"] is None


def test_each_flag_has_its_own_figures(repo):
    policy = "".join(f"[suites.{n}]\ntests = 'tests/test_{n}.py'\nflag = '{n.upper()}'\n" for n in ("add", "mul"))
    repo.start(CALC | {"checks.toml": policy}).append(ADD, "A = 1\n").append("calc/mul.py", "B = 1\nC = 2\nD = 3\n")
    coverage = repo.checks("run")["coverage"]
    assert {flag["name"]: flag["patch"]["percent"] for flag in coverage["flags"]} == {"ADD": 25, "MUL": 75}
    assert coverage["patch"]["percent"] == 100


def test_the_base_comes_from_a_whole_run_on_that_commit_and_is_compared_only_with_a_whole_run(calc):
    def compared(*options):
        coverage = calc.checks("run", *options)["coverage"]
        return coverage["comparison"], coverage["base"] and coverage["base"]["percent"], coverage["project"]["percent"]

    calc.append(ADD, "def sub(a, b):\n    return a - b\n")
    assert compared("--all") == ("no-base", None, 500 / 6)  # and this dirty tree must not be stored as the base's
    assert compared("--all")[0] == "no-base"
    calc.git("stash")
    calc.checks("run", "--all")
    calc.git("stash", "pop")
    assert compared("--all") == ("comparable", 100, 500 / 6)
    assert "-16.67% against" in calc.cli("show").out
    assert compared("--at-risk")[:2] == ("partial-run", None)
    for path in (calc.path / ".git/checks").rglob("*.json"):
        path.write_text("{damaged")
    assert compared("--all") == ("no-base", None, 500 / 6)


def test_on_a_merge_ref_everything_is_about_the_merged_tree_and_says_so(calc):
    head = calc.append(ADD, "def sub(a, b):\n    return a - b\n").commit()
    calc.git("switch", "-q", "main")
    calc.commit({ADD: "ONE = 1\nTWO = 2\n" + CALC[ADD]})
    calc.git("switch", "-q", "--detach")
    calc.git("merge", "-q", "--no-ff", "--no-edit", "work")
    result = calc.checks("run", "--base", "main")
    assert (result["change"]["head"], result["change"]["merged_head"]) == (calc.git("rev-parse", "HEAD"), head)
    assert result.lacking == {ADD: ([6], [])}
    assert f"is the merge of `{head[:7]}`" in calc.cli("show").out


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
