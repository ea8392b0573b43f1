"""The policy's commands, with real tools where the development set has them."""

import json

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
