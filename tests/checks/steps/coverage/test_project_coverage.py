"""Which files count towards project coverage, and how it is compared with the base."""

import json
import subprocess
import sys

from checks.core.coverage import FileCoverage, LineBranches
from checks.steps.coverage.project_coverage import sum_files
from tests.checks.repo import CALC

ADD = "calc/add.py"
FILE = FileCoverage.of([1, 3, 4], [5, 6], {3: LineBranches(2, frozenset({">5"})), 4: LineBranches(2, frozenset())})


def test_totals_add_up_the_files_that_have_statements():
    found = sum_files([FILE, FILE, FileCoverage.of([], [])])
    assert dict(found) == {"percent": 40, "hits": 4, "partials": 2, "misses": 4, "files": 2, "branches": 4}


def test_project_coverage_counts_the_files_that_coverage_py_itself_finds(repo):
    unused = "A = 1\nB = 2\n"
    files = ["calc/unused.py", "other/__init__.py", "top.py", "scripts/release.py", "packaging/backend/__init__.py"]
    repo.start(CALC | dict.fromkeys(files, unused) | {".coveragerc": "[run]\nsource = .\n"})
    result = repo.append("scripts/release.py", "C = 3\n").checks("run", "--all")
    for command in ("run -m pytest", "json --omit=tests/*"):
        subprocess.run([sys.executable, "-m", "coverage", *command.split()], cwd=repo.path, check=True)
    oracle, project = json.loads((repo.path / "coverage.json").read_text())["totals"], result["coverage"]["project"]
    assert (project["hits"], project["misses"]) == (oracle["covered_lines"], oracle["missing_lines"]) == (4, 6)
    assert result.lacking == {"scripts/release.py": ([3], [])}


def test_a_namespace_package_of_which_some_code_ran_counts_with_all_its_files(repo):
    files = {path: text for path, text in CALC.items() if path != "calc/__init__.py"}
    result = repo.start(files).write({"calc/unused.py": "A = 1\n"}).checks("run", "--all")
    assert result["coverage"]["project"]["misses"] == 1


def test_the_base_comes_from_a_full_run_on_that_commit_and_is_compared_only_with_a_full_run(calc):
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
    assert "-16.67% compared with" in calc.cli("show").out
    assert compared("--all", "--at-risk")[:2] == ("partial-run", None)
    for path in (calc.path / ".git/checks").rglob("*.json"):
        path.write_text("{damaged")
    assert compared("--all") == ("no-base", None, 500 / 6)
