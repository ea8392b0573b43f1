"""Public bug fixes, with no policy, against diff-cover. `PADDOCK_PROJECTS` names a folder of their clones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from checks.sources.python_text import first_lines
from tests.checks.repo import Repo, reference

pytestmark = pytest.mark.full


@pytest.mark.parametrize("project", ["click", "more-itertools"])
def test_patch_coverage_agrees_with_diff_cover(project, tmp_path, subtests):
    fixes = [json.loads(line) for line in reference("fix-commits.jsonl").read_text().splitlines()]
    origin = Path(os.environ.get("PADDOCK_PROJECTS", "-"), project)
    if not origin.exists():
        pytest.skip(f"PADDOCK_PROJECTS names no folder with a clone of {project}")
    Repo(tmp_path).git("clone", "-q", origin, "clone")
    repo, python = Repo(tmp_path / "clone"), tmp_path / "env/bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", "pytest<9", "coverage", "-e", repo.path], check=True)
    for fix in [fix for fix in fixes if fix["repo"].endswith(project)]:
        with subtests.test(fix["sha"][:7]):
            repo.git("checkout", "-qf", fix["sha"])
            repo.git("clean", "-qfdx")
            compare(repo, python, fix)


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
        starts = first_lines((repo.path / path).read_text()) if file["continued"] else {}
        overlooked = {starts[int(line)] for line in file["continued"]} - seen
        print(" ", path, "diff-cover:", len(other["covered_lines"]), "of", len(seen), "overlooked:", len(overlooked))
        assert (ran - overlooked, missed - overlooked) == (set(other["covered_lines"]), set(other["violation_lines"]))
