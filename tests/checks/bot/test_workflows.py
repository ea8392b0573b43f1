"""The workflow files, and the matrix of their jobs. test_act.py runs them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.checks.bot.local_github.http_server import ErrorResponse
from tests.checks.bot.sample_repository import BODY, GOOD, POLICY, TITLE
from tests.checks.repo import CALC, ROOT

BIN = Path(sys.executable).parent
COMMIT = "0123456789abcdef0123456789abcdef01234567"

SHARED_BUILD_AND_SERVICE = """
build = { run = "make", outputs = "build" }
suites.tests.services = "postgres"

[services.postgres]
image = "postgres:17"
env.POSTGRES_PASSWORD = "it's a test"
ports = "5432:5432"
options = "--health-cmd pg_isready"
"""


def test_a_run_without_the_analysis_is_incomplete(github_with_tests):
    pull_request = github_with_tests.open_pull_request({"docs/conf.py": "version = 1\n"})
    github_with_tests.run_tests_workflow(pull_request["head"])
    result = github_with_tests.post(pull_request)
    assert result["verdict"] == "incomplete"
    assert result.rules("code-") == [("code-missing", "warning")]


def test_without_runners_the_matrix_has_the_selected_suites_on_hosted_machines(repo):
    repo.start(CALC | {"checks.toml": POLICY + "suites.add.hardware = 'gpu'\nsuites.add.timeout = 61"})
    assert repo.write({"README.md": "x"}).cli("plan", "--matrix").out == "[]\n"
    job = {"suite": "add", "device": "cpu", "runner": ["ubuntu-latest"], "install": None, "minutes": 34}
    job |= {"analyse": True, "skip": "lint,measure", "name": "add", "services": []}
    job |= dict.fromkeys(("python", "shard", "build"))
    assert json.loads(repo.write(GOOD).cli("plan", "--matrix").out) == [job]


@pytest.fixture(params=[None, "https://github.com/acme/paddock.git", "https://git.example.com/tools/paddock"])
def workflows(request, calc):
    """This repository's, and those that `checks init` writes for another."""
    if not request.param:
        return ROOT
    if "example.com" in request.param:
        calc.write({"checks.toml": SHARED_BUILD_AND_SERVICE})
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
        elif "checks post" in text:
            assert "ref:" not in text
        assert "pull_request_target" not in triggers  # public repositories block it
        assert "schedule" not in triggers or set(triggers) == {"schedule", "workflow_dispatch"}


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
