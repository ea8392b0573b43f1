"""Analysing a test run with the project's own coverage.py and its settings."""

import json
import subprocess

import pytest

from tests.checks.repo import CALC, Repo
from tests.checks.steps.coverage.samples import python_with_coverage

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


@pytest.mark.parametrize("coverage_version", [None, pytest.param("7.0.0", marks=pytest.mark.full)])
def test_the_figures_are_those_of_coverage_py_itself(calc, tmp_path, coverage_version):
    python = python_with_coverage(coverage_version, tmp_path)
    calc.write({"calc/grade.py": GRADE, "tests/test_grade.py": TEST_GRADE})
    result = calc.checks("run", "--all", "--python", python)

    for command in ("run --branch --source=calc -m pytest", "json"):
        subprocess.run([python, "-m", "coverage", *command.split()], cwd=calc.path, check=True)
    oracle = json.loads((calc.path / "coverage.json").read_text())
    oracle_file = oracle["files"]["calc/grade.py"]
    lines_with_missing_branch = [line for line, _ in oracle_file["missing_branches"]]
    assert result.lacking == {"calc/grade.py": (oracle_file["missing_lines"], lines_with_missing_branch)}
    project = result["coverage"]["project"]
    assert (project["hits"] + project["partials"], project["misses"]) == (oracle["totals"]["covered_lines"], 1)


def test_the_projects_own_exclusions_apply(repo):
    settings = '[tool.coverage.run]\nomit = ["calc/gen_*"]\n[tool.coverage.report]\nexclude_also = ["def debug"]\n'
    repo.start(CALC | {"pyproject.toml": settings}).write({"calc/gen_x.py": "x = 1\n"})
    result = repo.append(ADD, "def debug():\n    pass\ndef real():\n    pass\n").checks("run")
    assert result.lacking == {ADD: ([6], [])}
    assert [(file["path"], file["omitted"]) for file in result["coverage"]["not_measured"]] == [("calc/gen_x.py", True)]


def test_the_projects_settings_for_its_own_reports_do_not_hide_what_ran(repo, tmp_path):
    """`[paths]` would move the data to the other checkout, and `contexts` would filter all of it out."""
    other_checkout = Repo(tmp_path / "other").write(CALC).path
    settings = f"""
        [paths]
        source =
            {other_checkout}/calc
            */calc
        [report]
        contexts = nightly
        fail_under = 100
    """
    result = repo.start(CALC | {".coveragerc": settings}).append(ADD, "A = 1\n").checks("run")
    assert result.lacking == {ADD: ([], [])}


def test_a_file_that_does_not_parse_or_has_an_odd_name_does_not_stop_the_analysis(calc):
    calc.write({"calc/broken.py": "def (\n", "calc/bell\a.py": "A = 1\nB = 2  # pragma: no cover\n"})
    result = calc.append(ADD, "A = 1\n").checks("run")
    assert result.lacking == {ADD: ([], []), "calc/bell\a.py": ([1], []), "calc/broken.py": ([1], [])}
