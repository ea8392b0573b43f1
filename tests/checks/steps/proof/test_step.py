"""Whether the tests notice a fix."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

from checks.core.test_id import TestId
from tests.checks.repo import Repo

SOURCE, TESTS = "calc/clamp.py", "tests/test_clamp.py"
BROKEN = "def clamp(x):\n    return min(x, 11)\n"
FIXED = BROKEN.replace("11", "10")
OLD_TESTS = """\
import pytest
from calc.clamp import clamp
from pathlib import Path

ROWS = [(1, 1)]

@pytest.fixture
def most():
    return 1

@pytest.mark.parametrize(("x", "y"), ROWS)
def test_rows(x, y):
    assert clamp(x) == y

def test_old(most):
    assert clamp(most) == min(most, 10)

def test_data():
    assert clamp(int(Path(__file__).with_name("x.txt").read_text())) <= 10

def test_unrelated():
    assert Path
"""
NEW_TEST = "\ndef test_new():\n    assert clamp(99) == 10\n"
FILES = {"calc/__init__.py": "", SOURCE: BROKEN, TESTS: OLD_TESTS, "tests/x.txt": "1"}
BLOCKING_POLICY = {
    "checks.toml": 'levels.proof-unnoticed = "error"\ndescription.sections = [{ name = "List", role = "checklist" }]'
}


def prove(repo, *args, title="Fix the limit"):
    return repo.review(["proof"], "--title", title, *args)


def prove_without_coverage(repo, *args, **options):
    """Without coverage, every test counts as one that may notice."""
    return prove(repo, *args, "--skip", "coverage", **options)


def evidence_by_test(result):
    """Return the outcome on the base and the kind of evidence for each test that noticed the fix, by its name."""
    noticing = [proof for proof in result["proof"] if proof["evidence"]]
    return {TestId(proof["test"]).name: (proof["base"], proof["evidence"]) for proof in noticing}


@pytest.mark.full
@pytest.mark.parametrize(
    ("files", "test"),
    [
        ({TESTS: OLD_TESTS + NEW_TEST}, "test_new"),
        ({TESTS: OLD_TESTS.replace("(1, 1)]", "(1, 1), (99, 10)]")}, "test_rows[99-10]"),
        ({TESTS: OLD_TESTS.replace("most, 10)\n", "most, 10)\n    assert clamp(99) == 10\n")}, "test_old"),
        ({TESTS: OLD_TESTS.replace("return 1", "return 99")}, "test_old"),
        ({"tests/x.txt": "99"}, "test_data"),
    ],
    ids=["function", "row", "assertion", "fixture", "data"],
)
def test_any_kind_of_test_change_can_prove_a_fix(repo, files, test):
    result = prove(repo.start(FILES).write({SOURCE: FIXED} | files))
    assert (evidence_by_test(result), result.findings("proof-")) == ({test: ("failed", "assertion")}, [])


def test_an_unnoticed_fix_blocks_by_policy_at_its_line_with_a_command_that_shows_it(repo):
    repo.start(FILES | BLOCKING_POLICY).commit({SOURCE: FIXED})
    result = prove(repo)
    (finding,) = result.findings("proof-")
    assert (result.code, finding["path"], finding["line"], result["undoing"]["tests"]) == (1, SOURCE, 2, 3)
    assert finding["message"].startswith("The tests reach this fix, but do not notice it")
    assert TESTS in finding["fix"]
    # The command is extended to print the source at the moment when the tests start.
    command = finding["detail"].replace(" && { ", f" && {{ cat {SOURCE}; ")
    shown = subprocess.run(command, shell=True, cwd=repo.path, capture_output=True, text=True)
    assert BROKEN in shown.stdout
    assert "4 passed" in shown.stdout
    assert (repo.path / SOURCE).read_text() == FIXED


@pytest.mark.parametrize(
    ("checklist_item", "commit_message"),
    [("Add unit tests. It needs a card.", "Limit"), ("Add unit tests.", "Limit\n\nNo-Test: It needs\n  a card")],
    ids=["checklist", "trailer"],
)
def test_a_reason_lifts_the_block_and_is_shown(repo, tmp_path, checklist_item, commit_message):
    body = tmp_path / "body.md"
    body.write_text(f"## List\n- [ ] {checklist_item}")
    repo.start(FILES | BLOCKING_POLICY).commit({SOURCE: FIXED}, commit_message)
    result = prove_without_coverage(repo, "--body-file", body, "--skip", "lint")
    assert (result.code, result.rules("proof-")) == (0, [("proof-unnoticed", "warning")])
    assert result.findings("proof-")[0]["message"].endswith("given: It needs a card")


def test_a_change_that_is_not_a_fix_or_edits_only_comments_needs_no_proof(repo):
    repo.start(FILES).write({SOURCE: FIXED})
    assert prove_without_coverage(repo, title="Lower the limit").findings("proof-") == []
    repo.write({SOURCE: BROKEN.replace(":\n", ':  # why\n    """At most."""\n')})
    assert prove_without_coverage(repo).findings("proof-") == []


def test_a_template_in_a_package_without_init_is_part_of_the_fix(repo):
    test = "import pathlib, pages.show\ndef test_it():\n    assert pathlib.Path('pages/page.md').read_text()"
    repo.start({"pages/show.py": "", "pages/page.md": "a", TESTS: test})
    result = prove_without_coverage(repo.write({"pages/page.md": "b", TESTS: test + " == 'b'"}))
    assert evidence_by_test(result) == {"test_it": ("failed", "assertion")}


@pytest.mark.parametrize(("expected", "rules"), [(11, ["proof-unnoticed"]), (12, [])], ids=["by the fix", "either way"])
def test_a_test_that_the_fix_breaks_is_no_proof_but_one_that_fails_either_way_may_become_it(repo, expected, rules):
    repo.start(FILES).write({SOURCE: FIXED, TESTS: OLD_TESTS + NEW_TEST.replace("10", str(expected))})
    result = prove_without_coverage(repo)
    assert result["verdict"] == "fail" and [rule for rule, _ in result.rules("proof-")] == rules


def test_failing_to_import_is_weak_evidence(repo):
    tests = OLD_TESTS.replace("import clamp", "import MOST, clamp") + NEW_TEST
    result = prove_without_coverage(repo.start(FILES).write({SOURCE: "MOST = 10\n" + FIXED, TESTS: tests}))
    assert (evidence_by_test(result)["test_new"], result.rules("proof-")) == (
        ("error", "absence"),
        [("proof-weak", "note")],
    )
    assert result.findings("proof-")[0]["message"].endswith(f"from 'calc.clamp' ({SOURCE})")


LIMIT_CLASS = "class Limit:\n    def clamp(self):\n        return self.most\n"


@pytest.mark.parametrize(
    ("source", "call", "evidence"),
    [
        (LIMIT_CLASS + "    def reset(self):\n        return 1\n", "reset()", "absence"),
        (LIMIT_CLASS.replace("(self)", "(self, x)") + "    most = 1\n", "clamp(2)", "absence"),
        (LIMIT_CLASS + "    most = 1\n", "clamp()", "exception"),
    ],
    ids=["a new method", "a new parameter", "an attribute that the source itself lacked"],
)
def test_a_test_of_something_new_is_told_from_a_test_of_a_defect(repo, source, call, evidence):
    test = f"from limit import Limit\ndef test_new():\n    assert Limit().{call}\n"
    result = prove_without_coverage(repo.start({"limit.py": LIMIT_CLASS}).write({"limit.py": source, TESTS: test}))
    assert evidence_by_test(result) == {"test_new": ("failed", evidence)}


def test_a_fix_to_a_latin_1_file_is_proved_and_mutated(repo):
    source = "# -*- coding: latin-1 -*-\ndef word(n):\n    return n + 1, 'caf{}'\n"
    repo.start({"words.py": source.format("è").encode("latin-1"), TESTS: "import words\ndef test_it(): words.word(0)"})
    repo.write({"words.py": source.format("é").encode("latin-1")})
    result = repo.review(["proof", "mutants"], "--title", "Fix the accent")
    assert (result.rules("proof-"), result["mutants"]["survived"]) == ([("proof-unnoticed", "warning")], 1)


def test_only_the_tests_that_changed_are_counted_with_those_that_inherit_them(repo):
    classes = "class Mixin:\n    def test_it(self):\n        assert clamp(1)\nclass TestOne(Mixin): pass\n"
    repo.start(FILES | {TESTS: OLD_TESTS + classes})
    new = "@pytest.mark.parametrize('x', [1, 2])\ndef test_new(x):\n    assert clamp(x)\n"
    repo.write({SOURCE: FIXED, TESTS: "import os\n" + OLD_TESTS + classes.replace("clamp(1)", "clamp(2)") + new})
    listed = [TestId(proof["test"]).name for proof in prove_without_coverage(repo)["proof"]]
    assert listed == ["TestOne::test_it", "test_new[1]", "test_new[2]"]
    assert "2 new or changed tests also pass without the change" in repo.cli("show").out


def test_a_test_that_crashes_on_the_base_is_evidence(repo):
    files = FILES | {SOURCE: "import os\ndef clamp(x):\n    return x if x < 11 else os._exit(3)\n"}
    result = prove_without_coverage(repo.start(files).write({SOURCE: FIXED, TESTS: OLD_TESTS + NEW_TEST}))
    assert evidence_by_test(result) == {"test_new": ("failed", "hang")}


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("def test_new():\n    assert Path('.git').exists()\n", "fails in a copy"),
        ("def test_a():\n    ROWS.append(clamp(99))\ndef test_new():\n    assert 11 not in ROWS\n", "then passed"),
    ],
)
def test_a_failure_that_does_not_repeat_or_is_caused_by_the_copy_proves_nothing(repo, test, cause):
    result = prove_without_coverage(repo.start(FILES | BLOCKING_POLICY).write({SOURCE: FIXED, TESTS: OLD_TESTS + test}))
    assert (evidence_by_test(result), result.rules("proof-")) == ({}, [("proof-unknown", "warning")])
    assert cause in result.findings("proof-")[0]["message"]


def moved_into(files, folder):
    return {path.replace("calc/", f"{folder}/calc/"): text for path, text in files.items()}


def test_the_base_is_imported_despite_an_editable_install_and_has_the_generated_files(repo, tmp_path):
    venv.create(tmp_path / "env")
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "own.pth").write_text(f"{repo.path / 'odd'}\n{Path(pytest.__file__).parents[1]}\n")
    repo.start(
        moved_into(FILES | {".gitignore": "_version.py\n", "calc/__init__.py": "from . import _version\n"}, "odd")
    )
    repo.write(moved_into({SOURCE: FIXED, "calc/_version.py": "", TESTS: OLD_TESTS + NEW_TEST}, "odd"))
    assert list(evidence_by_test(prove(repo, "--python", tmp_path / "env"))) == ["test_new"]
    assert repo.git("status", "--short", "--ignored").count("\n") == 2


@pytest.mark.parametrize("how", ["itself", "child", "script"])
def test_tests_that_import_from_the_working_tree_give_no_verdict_on_the_fix(repo, how):
    code = f"import sys; sys.path.insert(0, {str(repo.path)!r}); import calc.clamp; assert calc.clamp.clamp(99) == 10"
    body = code if how == "itself" else f"subprocess.run([{sys.executable!r}, '-c', {code!r}], check=True)"
    if how == "script":
        body = f"import runpy; assert runpy.run_path({str(repo.path / SOURCE)!r})['clamp'](99) == 10"
    repo.start(FILES | {TESTS: "def test_nothing():\n    pass\n"})
    result = prove(repo.write({SOURCE: FIXED, TESTS: f"import subprocess\ndef test_new():\n    {body}\n"}))
    assert result.rules("proof-") == [("proof-unknown", "warning")]
    assert "from outside that copy" in result.findings("proof-")[0]["message"]


def test_a_package_that_pytest_itself_imports_is_reverted_too(tmp_path):
    import iniconfig

    files = {f"src/iniconfig/{file.name}": file.read_bytes() for file in Path(iniconfig.__file__).parent.glob("*.py")}
    repo = Repo.create(tmp_path / "repo", files | {"tests/test_it.py": "import iniconfig\n"})
    repo.append("src/iniconfig/__init__.py", "COMMENTCHARS = '!'\n")
    repo.append("tests/test_it.py", "def test_new():\n    assert iniconfig.COMMENTCHARS == '!'\n")
    assert evidence_by_test(prove(repo)) == {"test_new": ("failed", "assertion")}


def test_a_failure_is_tried_again_and_on_the_base(repo, tmp_path):
    flaky = f"def test_flaky():\n    first = not (mark := Path({str(tmp_path / 'mark')!r})).exists()\n"
    flaky += "    mark.touch()\n    assert not first\ndef test_never():\n    assert clamp(99) == 5\n"
    repo.start(FILES | {TESTS: OLD_TESTS + flaky}).write({SOURCE: BROKEN.replace("x, 11", "x * x + 1, 11")})
    result = prove_without_coverage(repo, title="Square it")
    suite = result.suites["tests"]
    messages = [finding["message"] for finding in result.findings("tests-")]
    assert (suite["flaky"], len(suite["failed"])) == ([f"{TESTS}::test_flaky"], 4)
    assert [message.partition(":")[0] for message in messages] == [
        "`test_rows[1-1]` failed",
        "`test_old` failed",
        "`test_flaky` failed, then passed on retry",
        "`test_never` failed, as on the base",
    ]


def test_a_folder_that_the_change_stops_tracking_is_not_written_through(repo):
    repo.start(FILES | {"gen/v.py": "V = 1\n", "gen/w.py": ""}).git("rm", "-qr", "--cached", "gen")
    repo.commit({".gitignore": "gen/\n", "gen/v.py": "V = 'mine'\n", SOURCE: FIXED, TESTS: OLD_TESTS + NEW_TEST})
    assert list(evidence_by_test(repo.review(["proof", "mutants"]))) == ["test_new"]
    assert {path.name: path.read_text() for path in (repo.path / "gen").iterdir()} == {
        "v.py": "V = 'mine'\n",
        "w.py": "",
    }


def test_a_test_with_paths_in_its_id_and_everyday_mocks_proves_a_fix_in_a_module_named_setup(repo):
    test = """
        import os, pathlib, pytest, unittest.mock

        @pytest.mark.parametrize("case", list(pathlib.Path(__file__).parent.glob("*.txt")), ids=str)
        def test_case(case, monkeypatch):
            monkeypatch.setattr("os.getpid", lambda: 7)
            monkeypatch.setattr("json.dumps", lambda _: "{}")
            with unittest.mock.patch.dict(os.environ, clear=True):
                from calc.setup import clamp
                assert dict(os.environ) == {}
            assert clamp(int(pathlib.Path(case).read_text())) <= 10
    """
    repo.start(FILES | {"calc/setup.py": BROKEN, TESTS: test}).write({"calc/setup.py": FIXED, "tests/y.txt": "99"})
    result = prove(repo)
    assert (list(evidence_by_test(result)), result["findings"]) == ([f"test_case[{repo.path}/tests/y.txt]"], [])


def test_a_test_that_fails_only_after_another_is_not_flaky(repo):
    tests = "from lists import add\ndef test_1():\n    assert add(1) == [1]\ndef test_2():\n    assert add(2) == [2]\n"
    repo.start({"test_add.py": tests}).write({"lists.py": "def add(x, to=[]):\n    to.append(x)\n    return to\n"})
    assert repo.run_tests().suites["tests"]["failed"] == ["test_add.py::test_2"]
