"""The policy's commands, with real tools where the development set has them."""

import json
import shutil

import psutil
import pytest

from tests.checks.repo import CALC

EDIT = {"calc/add.py": "def add(a, b):\n    return b + a\n"}


def run(repo, policy, change=EDIT, options=("--skip", "tests,lint"), files=None):
    repo.start(CALC | {"checks.toml": policy} | (files or {})).write(change)
    return repo.checks("run", *options)


def message(result):
    (finding,) = result.findings("command-")
    return finding["message"]


def test_a_command_that_fails_blocks_with_its_cause_in_every_format(repo):
    policy = 'commands = { lint = "ruff check --isolated --no-cache --output-format concise .", fine = "true" }'
    result = run(repo, policy, {"calc/add.py": "import os\n"})
    assert (result.code, result.rules()) == (1, [("command-failed", "error")])
    assert [(command["name"], command["status"]) for command in result["commands"]] == [
        ("lint", "failed"),
        ("fine", "passed"),
    ]
    assert message(result).startswith("The command `lint` failed: it exited with 1.")
    for report_format in ("text", "markdown", "html"):
        assert "calc/add.py:1:8: F401" in repo.cli("show", "--format", report_format).out
    assert "F401" in (repo.path / ".git/checks/logs/commands/lint.log").read_text()


def test_paths_decide_whether_a_command_runs(repo):
    policy = '[commands.docs]\nrun = "false"\npaths = ["*.md"]'
    assert (run(repo, policy).code, repo.checks("run", "--skip", "tests")["commands"]) == (0, [])
    assert repo.checks("run", "--skip", "tests", "--all").code == 1
    assert repo.write({"README.md": "New\n"}).checks("run", "--skip", "tests,commands").code == 0
    assert repo.checks("run", "--skip", "tests").code == 1


def test_a_formatter_blocks_and_changes_neither_the_files_nor_the_repository(repo):
    policy = 'commands.format = "ruff format --isolated --no-cache . && git add -A && git branch side"'
    result = run(repo, policy, {"calc/add.py": "def add(a,b): return a+b\n"})
    (finding,) = result.findings()
    assert (result.code, finding["rule"], finding["path"]) == (1, "command-rewrote-files", "calc/add.py")
    assert "+def add(a, b):" in finding["detail"]
    assert (repo.path / "calc/add.py").read_text() == "def add(a,b): return a+b\n"
    assert (repo.git("status", "--short", "--ignored"), repo.git("branch", "--list", "side")) == ("M calc/add.py", "")


def test_a_command_sees_the_change_through_git_even_inside_a_git_hook(repo, monkeypatch):
    policy = (
        '''commands.files = """test "$(git diff --name-status $CHECKS_BASE | xargs)" = 'D calc/mul.py A new.py'"""'''
    )
    repo.start(CALC | {"checks.toml": policy}).write({"new.py": "x = 1\n", "calc/mul.py": None})
    monkeypatch.setenv("GIT_DIR", str(repo.path / ".git"))
    monkeypatch.setenv("GIT_WORK_TREE", str(repo.path))
    assert repo.checks("run", "--skip", "tests")["commands"][0]["status"] == "passed"
    assert repo.git("diff", "--cached") == ""


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("sleep 987.6 & wait", "it was still running after 1 s"),
        ("kill -SEGV $$", "a signal ended it (Segmentation fault)"),
        ("no-such-program --help", "it exited with 127"),
        ("false\\ntrue", "it exited with 1"),
    ],
)
def test_a_command_that_hangs_crashes_or_is_missing_never_passes(repo, script, cause):
    result = run(repo, f'[commands.bad]\nrun = "{script}"\ntimeout = {1 if "sleep" in script else 60}')
    assert result.code == 1
    assert cause in message(result)
    assert not any(process.info["cmdline"] == ["sleep", "987.6"] for process in psutil.process_iter(["cmdline"]))


def test_a_runners_junit_and_coverage_files_join_the_report(repo):
    policy = """
        suites = {}
        coverage.threshold = 80
        [commands.unit]
        run = "coverage run --branch -m pytest --junitxml=out/junit.xml || true"
        junit = "out/*.xml"
        coverage = ".coverage"
    """
    change = {"calc/add.py": "def add(a, b):\n    if a < 0:\n        return 0\n    return a - b\n"}
    result = run(repo, policy, change, options=["--skip", "lint"])
    assert sorted(result.rules("command-") + result.rules("coverage-t")) == [
        ("command-test-failed", "error"),
        ("coverage-threshold", "error"),
    ]
    assert message(result) == "`tests.test_add.test_add` failed in the command `unit`: assert -1 == 3"
    assert result.lacking == {"calc/add.py": ([3], [2])}
    assert [(command["passed"], command["failed"]) for command in result["commands"]] == [(1, 1)]
    assert repo.git("status", "--short", "--ignored") == "M calc/add.py"


def test_a_commands_coverage_of_another_language_joins_that_of_the_suites(repo):
    script = r"printf 'SF:%s/fast.c\nDA:1,1\nDA:2,0\nend_of_record\n' $PWD > c.info"
    policy = f'[commands.c]\nrun = {json.dumps(script)}\ncoverage = "c.info"\n'
    result = run(repo, policy, EDIT | {"fast.c": "int f() { g();\n return 1; }\n"}, options=["--skip", "lint"])
    assert result.lacking == {"calc/add.py": ([], []), "fast.c": ([2], [])}
    assert [flag["name"] for flag in result["coverage"]["flags"]] == ["CPU", "c"]


@pytest.mark.parametrize(
    ("key", "script", "cause"),
    [
        ("junit", "true", "it wrote no file that matches `result.out`"),
        ("junit", "echo '<testsuite>' > result.out", "`result.out` cannot be read"),
        ("junit", "echo '<testsuite/>' > result.out", "its JUnit report has no test that ran"),
        ("sarif", "echo '{}' > result.out", "`result.out` cannot be read"),
        ("coverage", "echo hello > result.out", "result.out"),
    ],
)
def test_a_missing_stale_or_damaged_result_file_blocks(repo, key, script, cause):
    stale = {".gitignore": "result.out\n", "result.out": '<testsuite><testcase name="old"/></testsuite>'}
    result = run(repo, f'[commands.tool]\nrun = {json.dumps(script)}\n{key} = "result.out"', files=stale)
    assert result.code == 1
    assert cause in message(result)
    assert "old" in (repo.path / "result.out").read_text()


def test_sarif_diagnostics_of_a_passing_command_are_shown_only_on_changed_lines(repo):
    script = "ruff check --isolated --no-cache --exit-zero --output-format sarif -o r.sarif ."
    files = {"calc/old.py": "import sys\n"}
    result = run(
        repo, f'[commands.lint]\nrun = "{script}"\nsarif = "r.sarif"', {"calc/add.py": "import os\n"}, files=files
    )
    assert [(f["rule"], f["path"], f["line"]) for f in result.findings()] == [("command-diagnostic", "calc/add.py", 1)]
    assert result.code == 0


def test_a_secret_in_the_output_is_masked(repo):
    token = "ghp_" + "a1" * 18
    assert token not in run(repo, f'commands.leak = "echo error: token {token} refused; exit 1"').out


@pytest.mark.parametrize(
    ("policy", "error"),
    [
        ("suites = {}", "`suites` may be empty only if there are `commands`"),
        ('[commands.a]\nrun = " "', "must be a shell command"),
        ('[commands.a]\nrun = "x"\njunit = "../out.xml"', "inside the project's folder"),
        ('[commands.a]\ncommand = "x"', "unknown key `commands.a.command`"),
    ],
)
def test_a_mistake_in_the_policy_is_named(calc, policy, error):
    assert error in calc.write({"checks.toml": policy}).checks("run").refusal


@pytest.mark.skipif(not shutil.which("bash"), reason="this machine has no bash")
@pytest.mark.parametrize("script", ["false | tee log", "if [[ -f README.md ]]; then exit 1; fi"])
def test_a_failure_is_not_hidden_by_a_pipe_or_by_the_syntax_of_bash(repo, script):
    assert "it exited with 1" in message(run(repo, f'commands.bad = "{script}"'))


@pytest.mark.full
def test_mypy_reports_an_error_in_a_module_that_it_only_follows(repo):
    files = {"main.py": "import calc.add\n"}
    result = run(repo, 'commands.types = "mypy main.py"', {"calc/add.py": "x: int = 'a'\n"}, files=files)
    assert "calc/add.py:1: error: Incompatible types" in message(result)


def test_a_command_imports_from_the_source_roots(repo):
    files = {"lib/prices.py": "", "lib/plugins/tax.py": "", "tools/check.py": "import prices, plugins.tax\n"}
    result = run(repo, 'sources = ["lib"]\ncommands.tool = "python tools/check.py"', files=files)
    assert result["commands"][0]["status"] == "passed"


def test_a_command_that_deletes_a_tracked_file_blocks(repo):
    assert message(run(repo, 'commands.gen = "rm calc/mul.py"')) == "The command `gen` would rewrite `calc/mul.py`."


@pytest.mark.full
def test_files_that_only_differ_by_the_repositorys_own_settings_are_not_rewritten(repo):
    repo.git("config", "core.autocrlf", "true")
    repo.git("config", "core.filemode", "false")
    policy = """commands.look = 'test "$(git diff --name-only HEAD | xargs)" = "calc/add.py local.ini"'"""
    repo.start(CALC | {"checks.toml": policy, "notes.txt": b"a\r\n", "local.ini": "a\n"})
    repo.git("update-index", "--skip-worktree", "local.ini")
    (repo.write(EDIT | {"local.ini": "mine\n"}).path / "README.md").chmod(0o755)
    assert repo.checks("run", "--skip", "tests,lint").rules() == []


@pytest.mark.full
def test_node_modules_stays_ignored_and_cannot_be_emptied(repo):
    packages = {f"node_modules/{name}": "1" for name in ("a/index.js", "@scope/b/index.js", ".package-lock.json")}
    script = """
        cat node_modules/a/index.js node_modules/@scope/b/index.js
        test -z "$(git ls-files --others --exclude-standard)"
        echo 2 > node_modules/.package-lock.json
        rm -r node_modules/@scope/* node_modules/*
    """
    files = packages | {".gitignore": "node_modules/\nenv/\n", "env/pyvenv.cfg": ""}
    assert run(repo, f"commands.install = {json.dumps(script)}", files=files).rules() == []
    assert {name: (repo.path / name).read_text() for name in packages} == packages


@pytest.mark.parametrize(("folder", "script"), [("reports", "true"), ("target", "touch target/new")])
@pytest.mark.full
def test_a_large_ignored_folder_gives_no_old_results_and_a_build_folder_is_not_shared(
    repo, monkeypatch, folder, script
):
    monkeypatch.setattr("checks.git.scratch_copy._MAX_FOLDER_ENTRIES", 0)
    files = {".gitignore": folder, f"{folder}/junit.xml": '<testsuite><testcase name="old"/></testsuite>'}
    result = run(repo, f'commands.tool = {{ run = "{script}", junit = "{folder}/junit.xml" }}', files=files)
    assert "it wrote no file that matches" in message(result)
    assert [file.name for file in (repo.path / folder).iterdir()] == ["junit.xml"]
