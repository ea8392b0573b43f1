"""The workflow files themselves, from `checks init` to a green pull request."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.checks.bot.local_github.actions import Actions
from tests.checks.bot.local_github.http_server import ErrorResponse
from tests.checks.bot.sample_repository import BODY, BROKEN, GOOD, POLICY, TITLE
from tests.checks.repo import CALC, ROOT

BIN = Path(sys.executable).parent
COMMIT = "0123456789abcdef0123456789abcdef01234567"
KINDS = ("review", "coverage", "status")


@pytest.fixture
def actions(github):
    done = github.clone.cli("init", "--from", f"https://github.com/acme/paddock@{COMMIT}", "--install", "true")
    assert done.out.count("Wrote .github/workflows/") == 3
    github.clone.commit()
    github.clone.git("push", "-q", "origin", "HEAD:main")
    github.required_checks = ["checks"]
    return Actions(github)


@pytest.mark.full
def test_a_fork_opens_with_a_bad_title_is_fixed_and_the_same_three_comments_turn_green(github, actions):
    actions.fire_push()
    pull_request = github.open_pull_request(BROKEN, "fix the adder")
    pull_request["author_association"] = "FIRST_TIME_CONTRIBUTOR"
    actions.fire_pull_request_events(pull_request, "opened")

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
    assert [(comment["path"], comment["line"]) for comment in github.inline_comments[1]] == [("calc/add.py", 2)] * 2
    assert "Undefined name `missing`" in review

    pull_request["title"] = TITLE
    head = github.push(pull_request, GOOD)
    actions.fire_pull_request_events(pull_request, "synchronize")

    assert [comment["id"] for comment in github.comments[1]] == ids
    assert github.required_check_state(pull_request) == "success"
    for kind in KINDS:
        assert "## ✅" in github.comment_text(pull_request, kind)
        assert f"`{head[:7]}`" in github.comment_text(pull_request, kind)
    resolved = github.comment_text(pull_request, "review").partition("**Resolved**")[2]
    assert "The title has no tag" in resolved
    assert "test_add` failed" in resolved
    assert "Whole project: 100% covered, +0.00% compared with" in github.comment_text(pull_request, "coverage")
    ran = [name for name, *_ in actions.jobs if name.startswith("suite")]
    assert ran == ["suite add", "suite mul", "suite add", "suite add"]
    assert "PASS" in actions.jobs[-1][-1]

    comment = github.add_comment(pull_request, "contributor", "/help")
    actions.fire(
        "issue_comment", {"action": "created", "issue": {"number": 1, "pull_request": {"url": "x"}}, "comment": comment}
    )
    assert "/skip-ci" in github.comment_text(pull_request, "help")


def test_a_change_that_selects_no_suite_is_analysed_as_on_a_laptop(github, actions):
    pull_request = github.open_pull_request({"docs/conf.py": "version = missing\n"})
    assert github.post(pull_request).rules("code-") == [("code-pending", "note")]
    assert github.required_check_state(pull_request) == "pending"
    actions.fire("pull_request", {"action": "opened", "pull_request": pull_request}, pull_request["head"])
    assert [name for name, *_ in actions.jobs if name.startswith(("suite", "analyse"))] == ["analyse"]
    github.clone.git("checkout", "-qf", "--detach", pull_request["head"]["sha"])
    laptop = github.clone.analyse("--skip", "lint")
    assert github.post(pull_request).rules("code-") == laptop.rules("code-") == [("code-undefined", "error")]
    assert github.required_check_state(pull_request) == "failure"


def test_a_run_without_the_analysis_is_incomplete(github_with_tests):
    pull_request = github_with_tests.open_pull_request({"docs/conf.py": "version = 1\n"})
    github_with_tests.run_tests_workflow(pull_request["head"])
    result = github_with_tests.post(pull_request)
    assert result["verdict"] == "incomplete"
    assert result.rules("code-") == [("code-missing", "warning")]


def test_a_forks_gpu_job_awaits_approval_and_cannot_pass_on_cpu(github, actions, monkeypatch):
    hardware = (
        "suites.add.hardware = { label = 'gpu', cards = 4 }\nhardware.gpu.runners = ['self-hosted', 'gpu-{cards}']\n"
    )
    github.commit_to_branch(
        {"checks.toml": POLICY + hardware + "hardware.gpu.verify = ['python', '-c', 'exit(\"no CUDA\")']\n"}
    )
    monkeypatch.setenv("CHECKS_HARDWARE", "gpu=4")
    pull_request = github.open_pull_request()
    actions.fire("pull_request", {"action": "opened", "pull_request": pull_request}, pull_request["head"])
    assert ("suite add", ["self-hosted", "gpu-4"], "checks-fork-hardware", "") in actions.jobs
    assert "cannot use the GPU of this machine: no CUDA" in github.comment_text(pull_request, "status")
    assert github.required_check_state(pull_request) == "failure"
    assert "INCOMPLETE" in github.comment_text(pull_request, "review")


def test_without_runners_the_matrix_has_the_selected_suites_on_hosted_machines(repo):
    repo.start(CALC | {"checks.toml": POLICY + "suites.add.hardware = 'gpu'\nsuites.add.timeout = 61"})
    assert repo.write({"README.md": "x"}).cli("plan", "--matrix").out == "[]\n"
    job = {"suite": "add", "device": "cpu", "runner": ["ubuntu-latest"], "install": None, "minutes": 34}
    job |= {"analyse": True, "skip": "lint,measure"}
    assert json.loads(repo.write(GOOD).cli("plan", "--matrix").out) == [job]


@pytest.fixture(params=[None, "https://github.com/acme/paddock.git", "https://git.example.com/tools/paddock"])
def workflows(request, calc):
    """This repository's, and those that `checks init` writes for another."""
    if not request.param:
        return ROOT
    assert calc.cli("init", "--from", f"{request.param}@{COMMIT}").code == 0
    return calc.path


def test_the_workflows_are_clean_under_actionlint(workflows):
    if not (program := shutil.which("actionlint", path=BIN) or shutil.which("actionlint")):
        pytest.skip("actionlint is not installed, and `make actionlint` found no conda to fetch it with")
    done = subprocess.run([program], cwd=workflows, capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stdout == ""


def test_the_workflows_are_clean_under_zizmor(workflows):
    files = [*workflows.glob(".github/workflows/*"), *workflows.glob("action.yml")]
    done = subprocess.run([BIN / "zizmor", "--offline", "--strict-collection", *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_no_job_both_holds_a_token_that_writes_and_meets_a_pull_requests_code(workflows):
    for path in workflows.glob(".github/workflows/*"):
        text = path.read_text()
        triggers = yaml.safe_load(text)[True]
        if "pull_request" in triggers:
            assert ": write" not in text
            assert "secrets." not in text
        elif "pull_request_target" in triggers:
            assert "ref:" not in text


def test_a_rerun_after_the_title_was_edited_checks_the_live_title(github, sleeps):
    pull_request = github.open_pull_request(title="bad")
    event = github.folder / "event.json"
    (event).write_text(json.dumps({"pull_request": pull_request}))
    pull_request |= {"title": TITLE, "body": BODY}
    (github.folder / "checks.toml").write_text(POLICY)
    assert github.cli("lint", "--pr", 1, token="read-only", GITHUB_EVENT_PATH=str(event)).code == 0

    def outage(request):
        raise ErrorResponse(503, "Unavailable")

    github.before_request = outage
    result = github.cli("lint", "--pr", 1, GITHUB_EVENT_PATH=str(event))
    assert result.code == 1
    assert "the event's title" in result.err
