"""`checks coverage`: flags, and which changed files count when other tools' reports are given."""

import shutil
import subprocess
import sys

import pytest

from tests.checks.repo import CALC
from tests.checks.steps.coverage.samples import SIGN, THREE_LINES, THRESHOLD, lcov_record, not_measured, three_line_lcov


def test_reports_may_have_flags(sign_project, sign_reports):
    coverage = sign_project.checks("coverage", f"GPU={sign_reports}/positive.xml", f"XPU={sign_reports}/negative.json")[
        "coverage"
    ]
    assert {flag["name"]: flag["patch"]["misses"] for flag in coverage["flags"]} == {"GPU": 2, "XPU": 3}


@pytest.mark.parametrize("flag", ["GPU", "cuda=12"])
def test_a_flag_and_its_report_may_both_contain_an_equals_sign(sign_project, sign_reports, tmp_path, flag):
    report = tmp_path / "python=3.11.xml"
    shutil.copy(sign_reports / "positive.xml", report)
    coverage = sign_project.checks("coverage", f"{flag}={report}")["coverage"]
    assert {entry["name"]: entry["patch"]["misses"] for entry in coverage["flags"]} == {flag: 2}


def test_a_changed_file_that_the_report_lacks_is_missed(sign_project, sign_reports):
    result = sign_project.append("calc/add.py", "A = 1\n").checks("coverage", sign_reports / "positive.xml")
    assert result.lacking["calc/add.py"] == ([3], [])


def test_a_report_in_the_tree_is_not_part_of_the_change(sign_project, sign_reports):
    shutil.copy(sign_reports / "positive.xml", sign_project.path)
    assert [file["path"] for file in sign_project.checks("coverage", "positive.xml")["files"]] == ["calc/sign.py"]


def test_a_report_of_another_version_of_the_file_is_pointed_out(sign_project, sign_reports):
    result = sign_project.write({"calc/sign.py": "# one\n# two\n" + SIGN}).checks(
        "coverage", sign_reports / "positive.xml"
    )
    assert [finding["path"] for finding in result.findings("coverage-stale")] == ["calc/sign.py"]


def test_other_languages_are_measured_where_a_report_covers_them(repo):
    repo.start(CALC).write({"k/a.cpp": "int f(int n) {\n  if (n) return 1;\n  return 0;\n}\n", "k/b.cpp": "int g();\n"})
    repo.write({"k/a.h": "int f(int);\n", "run.sh": "true\n"})
    lines = ("DA:1,5", "DA:2,5", "DA:3,0", "BRDA:2,0,0,5", "BRDA:2,0,1,0", "BRDA:1,e0,0,-")
    result = repo.checks("coverage", "-", stdin=lcov_record("/build/k/a.cpp", *lines))
    assert result.lacking == {"k/a.cpp": ([3], [2]), "k/b.cpp": ([1], [])}
    assert [file["path"] for file in result["coverage"]["not_measured"]] == ["k/a.h", "run.sh"]


@pytest.mark.parametrize("path", ["lib/cart.dart", "lib/cart.unheard-of", "bin/cart"])
def test_a_file_that_a_report_lists_counts_whatever_its_suffix(repo, path):
    result = repo.start(THRESHOLD).write({path: THREE_LINES}).checks("coverage", "-", stdin=three_line_lcov({path: 0}))
    assert (result.code, result.lacking) == (1, {path: ([1, 2, 3], [])})


def test_a_python_script_without_a_suffix_counts(repo, tmp_path):
    repo.start(THRESHOLD).write({"bin/tool": "def unused():\n    return 1\n"})
    data = tmp_path / "data"
    subprocess.run([sys.executable, "-m", "coverage", "run", f"--data-file={data}", "bin/tool"], cwd=repo.path, env={})
    assert repo.checks("coverage", data).lacking == {"bin/tool": ([2], [])}


def test_an_unlisted_file_is_missed_only_if_it_is_surely_code_that_can_run(repo):
    listed = ["a.dart", "a.go", "a.ts", "a.json"]
    tests = ["a_test.go", "a.spec.ts", "test/helper.dart"]
    repo.start(THRESHOLD).write(dict.fromkeys([*listed, *tests, "b.dart", "b.json", "b.d.ts", "b.yml"], THREE_LINES))
    repo.write({"types.go": "package a\ntype ID int\n"})
    result = repo.checks("coverage", "-", stdin=three_line_lcov(dict.fromkeys(listed, 1)))
    assert [path for path, (missed, _) in result.lacking.items() if missed] == ["b.dart"]
    assert not_measured(result) == ["b.d.ts", "b.json", "types.go"]
