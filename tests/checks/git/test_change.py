"""What counts as the change, on real repositories."""

import hashlib
import os

import pytest

from tests.checks.repo import CALC, Repo

LINES = "".join(f"value_{n} = {n}\n" for n in range(30))


def changed(repo, *options, **how):
    """Each file's status, and its counts of added and removed lines."""
    result = repo.checks("plan", *options, **how)
    return {
        file["path"]: (file["status"], scope["added"], scope["removed"])
        for file, scope in zip(result["files"], result["scope"], strict=True)
    }


@pytest.mark.parametrize(
    "name", [" lead.py", "a b/c d.py", "名字.py", 'q"uote.py', "tab\t.py", "new\nline.py", "-x.py", "[a]*.py"]
)
def test_files_keep_their_real_names(calc, name):
    calc.write({name: "x = 1\n"})
    assert changed(calc) == {name: ("added", 1, 0)}
    calc.commit()
    assert changed(calc) == {name: ("added", 1, 0)}


def test_a_name_that_is_not_unicode_is_still_reported(calc):
    assert changed(calc.write({os.fsdecode(b"caf\xe9.py"): "x = 1\n"})) == {"caf?.py": ("added", 1, 0)}


@pytest.mark.parametrize(
    "move",
    [lambda repo, a, b: repo.git("mv", a, b), lambda repo, a, b: (repo.path / a).rename(repo.path / b)],
    ids=["git mv", "mv"],
)
def test_a_rename_has_two_names_and_no_lines_and_tests_the_importers_of_the_old_name(calc, move):
    move(calc, "calc/add.py", "calc/plus.py")
    result = calc.checks("plan")
    assert result["files"] == [{"path": "calc/plus.py", "status": "renamed", "old_path": "calc/add.py"}]
    assert changed(calc) == {"calc/plus.py": ("renamed", 0, 0)}
    assert "tests/test_add.py" in result.selected


def test_the_final_newline_marker_is_not_a_line(calc):
    calc.write({"calc/add.py": CALC["calc/add.py"].rstrip()})
    assert calc.checks("plan")["scope"][0]["hunks"][0]["lines"] == [
        " def add(a, b):",
        "-    return a + b",
        "+    return a + b",
    ]


def test_a_submodule_and_a_link_are_files_with_no_lines(calc, tmp_path):
    other = Repo.create(tmp_path / "other", {"a.py": "x = 1\n"})
    calc.git("-c", "protocol.file.allow=always", "submodule", "add", other.path, "vendor")
    (calc.path / "calc/mul.py").unlink()
    (calc.path / "calc/mul.py").symlink_to("add.py")
    calc.commit()
    assert changed(calc) == {
        ".gitmodules": ("added", 3, 0),
        "calc/mul.py": ("modified", 0, 0),
        "vendor": ("added", 0, 0),
    }


def test_content_that_looks_like_a_diff_is_content(calc):
    calc.commit(
        {"a.patch": "diff --git a/x b/x\n--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+b\n", "b.bin": b"\0\1", "c.py": ""}
    )
    assert changed(calc) == {"a.patch": ("added", 6, 0), "b.bin": ("added", 0, 0), "c.py": ("added", 0, 0)}


def test_the_users_git_settings_change_nothing(repo, monkeypatch):
    repo.start({**CALC, "calc/long.py": LINES, "calc/名.py": "x = 1\n\ny = 2\n"})
    repo.git("mv", "calc/long.py", "calc/longer.py")
    repo.write(
        {"calc/longer.py": LINES.replace("= 3\n", "= 0\n").replace("= 14\n", "= 0\n"), "calc/名.py": "x = 1\n\ny = 3\n"}
    )
    before = repo.checks("plan", folder="calc").json
    order = repo.path / ".git" / "order"
    order.write_text("*名*\n")
    for setting in (
        *("diff.noprefix=true", "diff.mnemonicPrefix=true", "color.ui=always", "diff.context=0", "diff.renames=false"),
        *("diff.external=false", "diff.relative=true", "diff.interHunkContext=20", "diff.algorithm=patience"),
        *("diff.suppressBlankEmpty=true", "core.quotePath=false", "core.abbrev=4", f"diff.orderFile={order}"),
        *("diff.upper.textconv=tr a-z A-Z <", "log.showSignature=true", "status.showUntrackedFiles=no"),
    ):
        repo.git("config", *setting.split("=", 1))
    repo.write({".git/info/attributes": "*.py diff=upper\nlonger.py -diff\n"})
    monkeypatch.setenv("GIT_DIFF_OPTS", "--unified=9")
    assert repo.checks("plan", folder="calc").json == before


def test_only_the_branchs_own_changes_count_after_the_base_moved_on(calc):
    start = calc.git("rev-parse", "HEAD")
    calc.commit({"mine.py": "x = 1\n"})
    calc.git("switch", "-q", "main")
    calc.commit({"theirs.py": "y = 1\n", "calc/mul.py": None})
    calc.git("switch", "-q", "work")
    assert changed(calc) == {"mine.py": ("added", 1, 0)}
    assert calc.checks("plan")["change"]["merge_base"] == start


def test_committed_staged_unstaged_and_untracked_work_all_count(calc):
    calc.commit({"committed.py": "a = 1\n", ".gitignore": "ignored.py\n"})
    calc.write({"staged.py": "b = 1\n"}).git("add", "staged.py")
    calc.write({"calc/mul.py": None, "untracked.py": "c = 1\n", "ignored.py": "d = 1\n", "calc/__pycache__/a.pyc": "x"})
    calc.write({"env/pyvenv.cfg": "home = x\n", "env/lib/site.py": "e = 1\n"})
    assert {path: status for path, (status, *_) in changed(calc).items()} == {
        **dict.fromkeys([".gitignore", "committed.py", "staged.py", "untracked.py"], "added"),
        "calc/mul.py": "deleted",
    }


def test_the_content_of_a_stray_untracked_file_stays_out_of_the_report(calc):
    assert "hunter2" not in calc.write({".env": "PASSWORD=hunter2\n"}).checks("plan").out


def test_the_scope_names_functions_and_classes(repo):
    before = "class Pool:\n    def take(self):\n        return 1\n\n    def old(self): ...\ndef same(): ...\n"
    repo.start({"a.py": before})
    repo.write(
        {
            "a.py": before.replace("return 1", "return 2").replace("old", "new")
            + "\n\nclass Page:\n    def size(self): ...\n"
        }
    )
    assert [tuple(symbol.values()) for symbol in repo.checks("plan")["scope"][0]["symbols"]] == [
        ("Pool.take", "function", "modified"),
        ("Pool.new", "function", "added"),
        ("Page", "class", "added"),
        ("Pool.old", "function", "deleted"),
    ]


def test_a_run_leaves_the_working_tree_the_index_and_the_stash_as_they_were(calc):
    def state():
        files = (path for path in calc.path.rglob("*") if path.is_file() and ".git/checks/" not in path.as_posix())
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}

    calc.append("README.md", "stashed\n").git("stash")
    calc.append("calc/add.py", "X = 1\n").git("add", "-A")
    calc.write({"calc/new.py": "Y = 1\n"})
    before = state()
    assert calc.run_tests().suites["tests"]["passed"] == 2
    assert state() == before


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
    assert changed(repo) == {"a.py": ("added", 1, 0)}


def test_the_base_is_the_remotes_branch_and_not_a_local_one_that_holds_the_work(calc, tmp_path):
    calc.git("switch", "-q", "main")
    calc.git("branch", "release/1")
    clone = calc.clone(tmp_path / "clone")
    clone.commit({"one.py": "x = 1\n"})
    clone.commit({"two.py": "x = 2\n"})
    assert list(changed(clone)) == ["one.py", "two.py"]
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
    assert list(changed(clone, "--base", "origin/main")) == ["mine.py"]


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
