"""The generated workflows and action.yml, run by `act` against the local GitHub."""

import shutil
import subprocess
import sys

import pytest

from tests.checks.bot.local_github.actions import Actions
from tests.checks.bot.sample_repository import BROKEN, GOOD, POLICY, TITLE
from tests.checks.repo import ROOT, Repo

pytestmark = pytest.mark.full
COMMIT = "0123456789abcdef0123456789abcdef01234567"
KINDS = ("review", "coverage", "status")
RELEASED_COMMIT = "937ed6fd378a79e49d54a3a069dc8ef58f463d16"


def write_workflows(github, *options):
    github.clone.git("checkout", "-qf", "--detach", github.branch_tip("main"))
    done = github.clone.cli("init", "--from", f"https://github.com/acme/paddock@{COMMIT}", *options)
    assert done.code == 0, done.err
    github.clone.commit()
    github.clone.git("push", "-q", "origin", "HEAD:main")


@pytest.fixture
def actions(github):
    write_workflows(github, "--install", "true")
    github.required_checks = ["checks"]
    return Actions(github)


def test_a_fork_opens_with_a_bad_title_is_fixed_and_the_same_three_comments_turn_green(github, actions):
    github.commit_to_branch({"checks.toml": POLICY + "coverage.project = true"})
    actions.fire_push()
    pull_request = github.open_pull_request(BROKEN, "fix the adder")
    pull_request["author_association"] = "FIRST_TIME_CONTRIBUTOR"
    actions.fire_pull_request(pull_request, "opened")

    ids = [comment["id"] for comment in github.comments[1]]
    review, coverage, status = (github.comment_text(pull_request, kind) for kind in KINDS)
    assert len(ids) == 3
    assert github.required_check_state(pull_request) == "failure"
    assert pull_request["labels"] == [{"name": "OP"}]
    for part in (
        "Welcome, `contributor`",
        "## ❌ FAIL",
        "\n[BugFix][OP] Fix the adder\n",
        "tests/test_add.py::test_add",
    ):
        assert part in review
    assert "is taken from the base branch: `mul`" in coverage
    for part in ("## ❌ CI", "checks lint / lint", "`/re-run suite add`", "name 'missing' is not defined"):
        assert part in status
    assert [(comment["path"], comment["line"]) for comment in github.inline_comments[1]] == [("calc/add.py", 2)] * 3
    assert "Undefined name `missing`" in review

    pull_request["title"] = TITLE
    head = github.push(pull_request, GOOD)
    actions.fire_pull_request(pull_request, "synchronize")

    assert [comment["id"] for comment in github.comments[1]] == ids
    assert github.required_check_state(pull_request) == "success"
    for kind in KINDS:
        assert "## ✅" in github.comment_text(pull_request, kind)
        assert f"`{head[:7]}`" in github.comment_text(pull_request, kind)
    resolved = github.comment_text(pull_request, "review").partition("**Resolved**")[2]
    assert "The title has no tag" in resolved
    assert "test_add` failed" in resolved
    assert "Whole project: 100% covered, +0.00% compared with" in github.comment_text(pull_request, "coverage")
    assert actions.job_names("suite") == ["suite add", "suite add", "suite add", "suite mul"]

    comment = github.add_comment(pull_request, "contributor", "/help")
    actions.fire(
        "issue_comment", {"action": "created", "issue": {"number": 1, "pull_request": {"url": "x"}}, "comment": comment}
    )
    assert "/skip-ci" in github.comment_text(pull_request, "help")


def test_a_change_that_selects_no_suite_is_analysed_as_on_a_laptop(github, actions):
    pull_request = github.open_pull_request({"docs/conf.py": "version = missing\n"})
    assert github.post(pull_request).rules("code-") == [("code-pending", "note")]
    assert github.required_check_state(pull_request) == "pending"
    actions.fire_pull_request(pull_request, "opened")
    assert actions.job_names(("suite", "analyse")) == ["analyse"]
    github.clone.git("checkout", "-qf", "--detach", pull_request["head"]["sha"])
    laptop = github.clone.analyse("--skip", "lint")
    assert github.post(pull_request).rules("code-") == laptop.rules("code-") == [("code-undefined", "error")]
    assert github.required_check_state(pull_request) == "failure"


def test_a_forks_gpu_job_cannot_pass_on_cpu(github, actions):
    hardware = (
        "suites.add.hardware = { label = 'gpu', cards = 4 }\nhardware.gpu.runners = ['self-hosted', 'gpu-{cards}']\n"
    )
    github.commit_to_branch(
        {"checks.toml": POLICY + hardware + "hardware.gpu.verify = ['python', '-c', 'exit(\"no CUDA\")']\n"}
    )
    actions.variables["CHECKS_HARDWARE"] = "gpu=4"
    pull_request = github.open_pull_request()
    actions.fire_pull_request(pull_request, "opened")
    assert "cannot use the GPU of this machine: no CUDA" in github.comment_text(pull_request, "status")
    assert github.required_check_state(pull_request) == "failure"
    assert "INCOMPLETE" in github.comment_text(pull_request, "review")


def test_an_edit_keeps_the_results_and_a_new_base_branch_gets_new_ones(github, actions):
    expects_five = "from calc.add import add\n\n\ndef test_add():\n    assert add(2, 2) == 5\n"
    github.commit_to_branch({"tests/test_add.py": expects_five}, "next")
    pull_request = github.open_pull_request(title="no tag", author="maintainer")
    actions.fire_pull_request(pull_request, "opened")
    assert github.required_check_state(pull_request) == "failure"

    pull_request["title"] = TITLE
    actions.fire_pull_request(pull_request, "edited", changes={"title": {"from": "no tag"}})
    assert (github.required_check_state(pull_request), actions.job_names("suite")) == ("success", ["suite add"])

    merge_into_old_base = github.test_merge(pull_request)
    pull_request["base"] |= {"ref": "next", "sha": github.branch_tip("next")}
    event = {"action": "edited", "pull_request": pull_request, "changes": {"base": {"ref": {"from": "main"}}}}
    actions.fire("pull_request", event, pull_request["head"], merge_into_old_base)
    assert github.required_check_state(pull_request) == "failure"
    assert "assert 4 == 5" in github.comment_text(pull_request, "review")


def test_a_merge_group_is_tested_and_gets_the_required_check(github, actions):
    pull_request = github.open_pull_request()
    group = github.enqueue(pull_request)
    actions.fire_merge_group(group)
    assert github.required_check_state({"head": group}) == "success"

    order = "from calc.add import add\n\n\ndef test_add():\n    assert add('a', 'b') == 'ab'\n"
    github.commit_to_branch({"tests/test_add.py": order})
    group = github.enqueue(pull_request)
    actions.fire_merge_group(group)
    assert github.required_check_state({"head": group}) == "failure"
    assert github.comments[1] == []


def test_a_sharded_matrix_builds_once_for_each_python_and_its_coverage_is_merged(github, actions):
    policy = """
        coverage.threshold = 100
        build = { run = 'echo built >> "$LOCAL_BUILDS"; mkdir -p out; echo 1 > out/one', outputs = "out" }
        suites.all = { shards = 2, pythons = ["3.11", "3.13"] }
        """
    reads_build = "def test_build():\n    assert open('out/one').read() == '1\\n'\n"
    github.commit_to_branch({"checks.toml": policy, ".gitignore": "out\n", "tests/test_build.py": reads_build})
    write_workflows(github, "--upgrade")
    builds = actions.variables["LOCAL_BUILDS"] = github.folder / "builds"
    pull_request = github.open_pull_request(GOOD | {"calc/mul.py": "def mul(a, b):\n    return b * a\n"})
    actions.fire_pull_request(pull_request, "opened")

    assert actions.job_names("suite") == [f"suite all ({py}, {n} of 2)" for py in ("3.11", "3.13") for n in (1, 2)]
    assert "Python 3.13" in dict(actions.logs)["suite all (3.13, 2 of 2)"]
    assert builds.read_text() == "built\n" * 2
    assert github.required_check_state(pull_request) == "success", github.comment_text(pull_request, "review")
    assert "100% of the patch" in github.comment_text(pull_request, "coverage")


def test_the_sweep_answers_a_pull_request_whose_events_were_lost(github, actions):
    pull_request = github.open_pull_request(title="no tag")
    actions.fire("schedule", {})
    assert github.required_check_state(pull_request) == "failure"


def test_the_workflows_of_the_first_release_are_upgraded_by_one_command(github, tmp_path):
    if subprocess.run(["git", "cat-file", "-e", RELEASED_COMMIT], cwd=ROOT).returncode:
        pytest.skip("this clone lacks the released commit")
    (tmp_path / "released").mkdir()
    subprocess.run(
        f"git archive {RELEASED_COMMIT} checks templates | tar -xC {tmp_path}/released", shell=True, cwd=ROOT
    )
    github.commit_to_branch({"checks.toml": 'preset = "fastdeploy"\ndescription.sections = ["Motivation"]\n'})
    init = ["init", "--from", f"https://github.com/acme/paddock@{COMMIT}", "--install", "echo my own command"]
    released = f"import sys; sys.path.insert(0, '{tmp_path}/released'); from checks.cli import main; main()"
    assert github.clone.spawn(*init, command=[sys.executable, "-c", released]).code == 0
    assert "pull_request_target" in (github.clone.path / ".github/workflows/checks-bot.yml").read_text()
    github.clone.commit()
    github.clone.git("push", "-q", "origin", "HEAD:main")

    actions = Actions(github)
    pull_request = github.open_pull_request()
    actions.fire_pull_request(pull_request, "opened")
    assert "left out `tests/test_mul.py`" in github.comment_text(pull_request, "review")  # they pass `--at-risk`

    write_workflows(github, "--upgrade")
    actions.fire_pull_request(pull_request, "reopened")
    assert github.required_check_state(pull_request) == "success"
    assert "echo my own command" in (github.clone.path / ".github/workflows/checks-tests.yml").read_text()
    assert "pull_request_target" not in (github.clone.path / ".github/workflows/checks-bot.yml").read_text()


def test_the_action_installs_checks_on_a_python_that_needs_its_library_path(github, actions, tmp_path):
    """On a self-hosted runner, the Python of actions/setup-python cannot start without LD_LIBRARY_PATH."""
    for path in Repo(ROOT).git("ls-files", ":!tests", ":!docs", ":!benchmarks").split():
        (actions.actions_folder / "acme/paddock" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, actions.actions_folder / "acme/paddock" / path)
    python = tmp_path / "tool-cache/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\necho "$LD_LIBRARY_PATH" | grep -q tool-cache/lib && exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    actions.variables["LOCAL_PYTHON"] = python
    workflow = f"""
        name: own
        on: {{push: }}
        jobs:
          only:
            runs-on: ubuntu-latest
            steps:
              - uses: acme/paddock@{COMMIT}
                with: {{args: --version}}
              - run: grep tool-cache/lib "$(command -v checks)" && ! echo "$LD_LIBRARY_PATH" | grep tool-cache
        """
    github.commit_to_branch({f".github/workflows/checks-{name}.yml": None for name in ("tests", "bot")})
    github.commit_to_branch({".github/workflows/own.yml": workflow})
    actions.fire_push()
    assert [run["conclusion"] for run in github.runs] == ["success"], actions.logs
    assert "checks 0." in actions.logs[0][1]
