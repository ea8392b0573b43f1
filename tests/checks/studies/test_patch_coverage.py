"""Compares our patch coverage with diff-cover's, on real bug fixes in public projects that have no policy."""

import json
import os
import sys

import pytest

from checks.python.statements import statement_first_lines

pytestmark = pytest.mark.full


@pytest.mark.parametrize("public", ["click", "more-itertools"], indirect=True)
def test_patch_coverage_agrees_with_diff_cover(public, subtests):
    for fix in public.fixes:
        with subtests.test(fix["sha"][:7]):
            public.check_out(fix["sha"])
            assert_same_lines_as_diff_cover(public, fix)


def assert_same_lines_as_diff_cover(repo, fix):
    result = repo.checks("run", "--base", fix["base"], "--python", repo.python)
    assert result.suites["tests"]["passed"] > 0
    print(fix["sha"][:7], result["verdict"], result["coverage"]["patch"])
    our_files = {file["path"]: file for file in result["coverage"]["files"]}
    diff_cover_files = run_diff_cover(repo, fix["base"])

    for path in fix["source_files"]:
        our_file = our_files.get(path, {"hit": [], "partial": [], "missed": [], "continued": {}})
        diff_cover_file = diff_cover_files.get(path, {"covered_lines": [], "violation_lines": []})
        covered = set(diff_cover_file["covered_lines"])
        violations = set(diff_cover_file["violation_lines"])

        # diff-cover overlooks a changed statement if its first line did not change.
        overlooked = set()
        if our_file["continued"]:
            first_lines = statement_first_lines((repo.path / path).read_text())
            overlooked = {first_lines[int(line)] for line in our_file["continued"]} - covered - violations
        print(f"  {path} diff-cover: {len(covered)} of {len(covered | violations)}, overlooked: {len(overlooked)}")

        ran = {*our_file["hit"], *our_file["partial"]}  # diff-cover counts a partial as covered
        assert ran - overlooked == covered
        assert set(our_file["missed"]) - overlooked == violations


def run_diff_cover(repo, base):
    """Run the tests under plain coverage.py, and return diff-cover's result for each changed file."""
    environment = {**os.environ, "COVERAGE_FILE": str(repo.path / ".git/coverage")}
    for command in ("run --branch -m pytest -q", "xml -o .git/coverage.xml"):
        repo.spawn("-m", "coverage", *command.split(), command=[repo.python], env=environment)
    options = [".git/coverage.xml", "--compare-branch", base, "--format", "json:.git/diff-cover.json"]
    assert repo.spawn("-m", "diff_cover.diff_cover_tool", *options, command=[sys.executable]).code == 0
    return json.loads((repo.path / ".git/diff-cover.json").read_text())["src_stats"]
