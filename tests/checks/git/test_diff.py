"""Which files and lines count as changed, in real repositories."""

import hashlib
import os

import pytest

from tests.checks.git.plan import changed_files
from tests.checks.repo import CALC, Repo

THIRTY_LINES = "".join(f"value_{n} = {n}\n" for n in range(30))


@pytest.mark.parametrize(
    "name", [" lead.py", "a b/c d.py", "名字.py", 'q"uote.py', "tab\t.py", "new\nline.py", "-x.py", "[a]*.py"]
)
def test_files_keep_their_real_names(calc, name):
    calc.write({name: "x = 1\n"})
    assert changed_files(calc) == {name: ("added", 1, 0)}
    calc.commit()
    assert changed_files(calc) == {name: ("added", 1, 0)}


def test_a_name_that_is_not_unicode_is_still_reported(calc):
    assert changed_files(calc.write({os.fsdecode(b"caf\xe9.py"): "x = 1\n"})) == {"caf?.py": ("added", 1, 0)}


@pytest.mark.parametrize(
    "move",
    [lambda repo, a, b: repo.git("mv", a, b), lambda repo, a, b: (repo.path / a).rename(repo.path / b)],
    ids=["git mv", "mv"],
)
def test_a_rename_has_two_names_and_no_lines_and_tests_the_importers_of_the_old_name(calc, move):
    move(calc, "calc/add.py", "calc/plus.py")
    result = calc.checks("plan")
    assert result["files"] == [{"path": "calc/plus.py", "status": "renamed", "old_path": "calc/add.py"}]
    assert changed_files(calc) == {"calc/plus.py": ("renamed", 0, 0)}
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
    assert changed_files(calc) == {
        ".gitmodules": ("added", 3, 0),
        "calc/mul.py": ("modified", 0, 0),
        "vendor": ("added", 0, 0),
    }


def test_content_that_looks_like_a_diff_is_content(calc):
    calc.commit(
        {"a.patch": "diff --git a/x b/x\n--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+b\n", "b.bin": b"\0\1", "c.py": ""}
    )
    assert changed_files(calc) == {"a.patch": ("added", 6, 0), "b.bin": ("added", 0, 0), "c.py": ("added", 0, 0)}


def test_the_users_git_settings_change_nothing(repo, monkeypatch):
    repo.start({**CALC, "calc/long.py": THIRTY_LINES, "calc/名.py": "x = 1\n\ny = 2\n"})
    repo.git("mv", "calc/long.py", "calc/longer.py")
    repo.write(
        {
            "calc/longer.py": THIRTY_LINES.replace("= 3\n", "= 0\n").replace("= 14\n", "= 0\n"),
            "calc/名.py": "x = 1\n\ny = 3\n",
        }
    )
    before = repo.checks("plan", folder="calc").json
    order = repo.path / ".git" / "order"
    order.write_text("*名*\n")
    settings = {
        "diff.noprefix": "true",
        "diff.mnemonicPrefix": "true",
        "color.ui": "always",
        "diff.context": "0",
        "diff.renames": "false",
        "diff.external": "false",
        "diff.relative": "true",
        "diff.interHunkContext": "20",
        "diff.algorithm": "patience",
        "diff.suppressBlankEmpty": "true",
        "core.quotePath": "false",
        "core.abbrev": "4",
        "diff.orderFile": str(order),
        "diff.upper.textconv": "tr a-z A-Z <",
        "log.showSignature": "true",
        "status.showUntrackedFiles": "no",
    }
    for name, value in settings.items():
        repo.git("config", name, value)
    repo.write({".git/info/attributes": "*.py diff=upper\nlonger.py -diff\n"})
    monkeypatch.setenv("GIT_DIFF_OPTS", "--unified=9")
    assert repo.checks("plan", folder="calc").json == before


def test_committed_staged_unstaged_and_untracked_work_all_count(calc):
    calc.commit({"committed.py": "a = 1\n", ".gitignore": "ignored.py\n"})
    calc.write({"staged.py": "b = 1\n"}).git("add", "staged.py")
    calc.write({"calc/mul.py": None, "untracked.py": "c = 1\n", "ignored.py": "d = 1\n", "calc/__pycache__/a.pyc": "x"})
    calc.write({"env/pyvenv.cfg": "home = x\n", "env/lib/site.py": "e = 1\n"})
    assert {path: status for path, (status, *_) in changed_files(calc).items()} == {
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
    def file_hashes():
        files = (path for path in calc.path.rglob("*") if path.is_file() and ".git/checks/" not in path.as_posix())
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}

    calc.append("README.md", "stashed\n").git("stash")
    calc.append("calc/add.py", "X = 1\n").git("add", "-A")
    calc.write({"calc/new.py": "Y = 1\n"})
    before = file_hashes()
    assert calc.run_tests().suites["tests"]["passed"] == 2
    assert file_hashes() == before
