"""The worktrees of one repository do not see each other's last run."""

from tests.checks.repo import Repo


def test_show_prints_the_last_run_of_its_own_worktree(calc, tmp_path):
    calc.git("worktree", "add", "-q", "-b", "other", tmp_path / "other", "main")
    other = Repo(tmp_path / "other")

    calc.append("calc/add.py", "A = 1\n").run_tests("--skip", "tests")
    assert "No run has been saved in this worktree" in other.cli("show").refusal

    other.append("calc/mul.py", "B = 1\n").run_tests("--skip", "tests")
    assert [file["path"] for file in calc.checks("show")["files"]] == ["calc/add.py"]
    assert [file["path"] for file in other.checks("show", folder="tests")["files"]] == ["calc/mul.py"]
