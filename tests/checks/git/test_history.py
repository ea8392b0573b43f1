"""Which commit the work is compared with, in real repositories and clones."""

import pytest

from tests.checks.git.plan import changed_files
from tests.checks.repo import CALC, Repo


def test_only_the_branchs_own_changes_count_after_the_base_moved_on(calc):
    start = calc.git("rev-parse", "HEAD")
    calc.commit({"mine.py": "x = 1\n"})
    calc.git("switch", "-q", "main")
    calc.commit({"theirs.py": "y = 1\n", "calc/mul.py": None})
    calc.git("switch", "-q", "work")
    assert changed_files(calc) == {"mine.py": ("added", 1, 0)}
    assert calc.checks("plan")["change"]["merge_base"] == start


def test_a_fresh_clone_of_main_reports_on_the_last_commit_and_only_tests_block(repo, tmp_path):
    repo.commit({**CALC, "checks.toml": 'preset = "fastdeploy"\ncoverage.threshold = 80\n'})
    repo.commit({"calc/unused.py": "x = 1\n"}, "no tag")
    clone = repo.clone(tmp_path / "clone")
    result = clone.checks("run")
    assert (result.code, result["change"]["last_commit"], result.lacking) == (0, True, {"calc/unused.py": ([1], [])})
    assert {("title-tag", "warning"), ("coverage-threshold", "warning")} <= set(result.rules())
    assert "There are no changes since `origin/main`" in clone.cli("show").out
    repo.commit({"calc/add.py": "def add(a, b):\n    return 0\n"})
    clone.git("pull", "-q")
    assert clone.run_tests().code == 1


def test_a_first_commit_is_compared_with_nothing(repo):
    repo.commit({"a.py": "x = 1\n"})
    assert changed_files(repo) == {"a.py": ("added", 1, 0)}


def test_the_base_is_the_remotes_branch_and_not_a_local_one_that_holds_the_work(calc, tmp_path):
    calc.git("switch", "-q", "main")
    calc.git("branch", "release/1")
    clone = calc.clone(tmp_path / "clone")
    clone.commit({"one.py": "x = 1\n"})
    clone.commit({"two.py": "x = 2\n"})
    assert list(changed_files(clone)) == ["one.py", "two.py"]
    assert clone.checks("plan", "--target", "release/1")["change"]["base"] == "origin/release/1"
    assert clone.checks("plan", "--base", "origin/release/1")["target"] == "release/1"


def test_a_linked_work_tree_works(calc, tmp_path):
    calc.git("worktree", "add", "-q", "-b", "other", tmp_path / "linked")
    assert Repo(tmp_path / "linked").append("calc/add.py", "X = 1\n").checks("run").lacking == {"calc/add.py": ([], [])}


def test_a_shallow_clone_without_the_merge_base_is_refused_until_it_is_deepened(calc, tmp_path):
    calc.commit({"mine.py": "x = 1\n"})
    calc.git("switch", "-q", "main")
    calc.commit({"theirs.py": "y = 1\n"})
    clone = calc.clone(tmp_path / "clone", "--depth=1", "--no-single-branch", "--branch=work")
    assert "git fetch --unshallow" in clone.checks("run", "--base", "origin/main").refusal
    clone.git("fetch", "-q", "--unshallow")
    assert list(changed_files(clone, "--base", "origin/main")) == ["mine.py"]


@pytest.mark.parametrize("branch", ["main", "work"])
def test_a_checkout_of_depth_one_is_refused(calc, tmp_path, branch):
    assert "fetch-depth: 0" in calc.clone(tmp_path / "clone", "--depth=1", f"--branch={branch}").checks("run").refusal


def test_no_repository_is_refused(tmp_path):
    assert "git init" in Repo(tmp_path).checks("run").refusal


def test_no_commits_is_refused(repo):
    assert "no commits yet" in repo.checks("run").refusal


def test_an_unknown_base_is_refused_with_the_nearest_one(calc):
    assert "Did you mean `main`?" in calc.checks("run", "--base", "mian").refusal
    assert "is not a branch" in calc.checks("run", "--base=--output=x").refusal


def test_a_base_with_another_history_is_refused(calc):
    calc.git("switch", "-q", "--orphan", "pages")
    calc.commit({"a.md": "x\n"})
    assert "no commit in common" in calc.checks("run").refusal
