"""Public bug fixes, with no policy, against diff-cover."""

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
            compare(public, public.python, fix)


def compare(repo, python, fix):
    ours = repo.checks("run", "--base", fix["base"], "--python", python)
    assert ours.suites["tests"]["passed"] > 0
    data = {**os.environ, "COVERAGE_FILE": str(repo.path / ".git/coverage")}
    for command in ("run --branch -m pytest -q", "xml -o .git/coverage.xml"):
        repo.spawn("-m", "coverage", *command.split(), command=[python], env=data)
    options = f".git/coverage.xml --compare-branch {fix['base']} --format json:.git/theirs.json".split()
    assert repo.spawn("-m", "diff_cover.diff_cover_tool", *options, command=[sys.executable]).code == 0
    theirs = json.loads((repo.path / ".git/theirs.json").read_text())["src_stats"]
    files = {file["path"]: file for file in ours["coverage"]["files"]}
    print(fix["sha"][:7], ours["verdict"], ours["coverage"]["patch"])
    for path in fix["source_files"]:
        file = files.get(path, {"hit": [], "partial": [], "missed": [], "continued": {}})
        other = theirs.get(path, {"covered_lines": [], "violation_lines": []})
        # diff-cover takes a partial for a hit, and overlooks a statement whose first line did not change.
        ran, missed = {*file["hit"], *file["partial"]}, set(file["missed"])
        seen = {*other["covered_lines"], *other["violation_lines"]}
        starts = statement_first_lines((repo.path / path).read_text()) if file["continued"] else {}
        overlooked = {starts[int(line)] for line in file["continued"]} - seen
        print(" ", path, "diff-cover:", len(other["covered_lines"]), "of", len(seen), "overlooked:", len(overlooked))
        assert (ran - overlooked, missed - overlooked) == (set(other["covered_lines"]), set(other["violation_lines"]))
